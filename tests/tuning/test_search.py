"""The search, on made-up models whose quality and speed are known everywhere."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.seeded_models import seeded_flux
from trt_attn import TrtAttnError
from trt_attn.families import family_for
from trt_attn.plugins.cuda import device
from trt_attn.sizes import Size
from trt_attn.tuning import target
from trt_attn.tuning.candidates import Candidate, Recipe, Trial
from trt_attn.tuning.choices import most_sensitive, skipping_ladders
from trt_attn.tuning.search import Search
from trt_attn.tuning.target import Target
from trt_attn.tuning.work import ATTENTION, GemmError, count_products

GEMMS = [GemmError(["touchy"], 0.8, 10), GemmError(["middling"], 0.5, 10), GemmError(["sturdy"], 0.33, 80)]
BLACKWELL = Target("sm_120", "tensorrt", True, ("fp8", "int8", "nvfp4"), ("fp8",))


class MadeUpTrials:
    """Squared errors add up. `errors` has one for each format, for fp8 attention, and for each way to skip steps."""

    def __init__(self, steps, errors, held_out_loss=0.0, target=BLACKWELL, self_attention=0.0):
        self.self_attention = self_attention  # its share of the work
        self.steps, self.errors, self.held_out_loss, self.target = steps, errors, held_out_loss, target
        self.spent, self.drawn = 1.0, {}

    def quantized(self, recipe):
        format, *rules = dict(recipe.options).get("quantize", [None])
        return format, [gemm for gemm in GEMMS if format and f"{gemm.layers[0]}=none" not in rules]

    def gemm_errors(self, recipe):
        return GEMMS

    def step_cost(self, recipe):
        format, gemms = self.quantized(recipe)
        saved = sum(gemm.work for gemm in gemms) * (0.75 if format == "nvfp4" else 0.5)
        dense = (125 - saved - 12 * ("precision" in dict(recipe.options))) / 125
        return dense * (1 - self.sparse_saving(recipe.sparsity or 0))

    def sparse_saving(self, sparsity):
        return self.self_attention * sparsity

    def judge(self, candidate, held_out=False):
        recipe, skipping = candidate
        format, gemms = self.quantized(recipe)
        error = 1e-6 + sum(self.errors[format] * gemm.error**2 for gemm in gemms)
        error += self.errors["attention"] * ("precision" in dict(recipe.options))
        error += 2e-4 * (recipe.sparsity or 0) ** 3
        computed = 1 / (1 + 10 * (skipping.cache_threshold or 0))
        if forecast := skipping.forecast:
            computed = sum(map(forecast.computes, range(self.steps))) / self.steps
        error += self.errors[forecast.warmup if forecast else "cache"] * (1 / computed - 1) ** 2
        psnr = -10 * math.log10(error) - self.held_out_loss * held_out
        trial = Trial(candidate, psnr, 0, computed * self.step_cost(recipe), computed, 0)
        self.spent += computed / 2 * ((candidate, held_out) not in self.drawn)
        self.drawn[candidate, held_out] = trial
        return trial


def errors_of(default=1.0, **errors):
    return dict.fromkeys(("fp8", "int8", "nvfp4", "attention", "cache", 1, 2, 3), default) | errors


ERRORS = st.fixed_dictionaries({name: st.floats(-7, 0).map(lambda power: 10**power) for name in errors_of()})


@settings(max_examples=150)
@given(st.integers(1, 50), ERRORS, st.floats(15, 65), st.floats(0, 12))
def test_a_choice_meets_the_budget_on_both_halves_within_twenty_drawings(steps, errors, budget, loss):
    trials = MadeUpTrials(steps, errors, loss)
    choice = Search(trials, budget).run()
    assert trials.spent <= 20
    assert (choice is not None) == (60 - loss >= budget)
    if choice:
        assert min(trials.drawn[choice.candidate, held_out].psnr for held_out in (False, True)) >= budget


@given(st.integers(1, 50), ERRORS, st.floats(15, 59))
def test_no_way_to_skip_steps_is_faster_than_the_one_chosen(steps, errors, budget):
    trials = MadeUpTrials(steps, errors, target=Target("cpu", "ort-cpu", True))
    choice = Search(trials, budget).run()
    every = [trials.judge(Candidate(Recipe(), skipping)) for ladder in skipping_ladders(steps) for skipping in ladder]
    assert choice.cost == pytest.approx(min(trial.cost for trial in every if trial.psnr >= budget))


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (errors_of(), {}),
        (errors_of(nvfp4=1e-5, fp8=1e-6), {"quantize": ("nvfp4",)}),
        (errors_of(int8=1e-5, attention=1e-5), {"quantize": ("int8",), "precision": "fp8"}),
        (errors_of(fp8=2e-4), {"quantize": ("fp8", "touchy=none")}),
        (errors_of(fp8=5e-4), {"quantize": ("fp8", "touchy=none", "middling=none")}),
    ],
)
def test_it_quantises_what_the_budget_allows(errors, expected):
    assert dict(Search(MadeUpTrials(4, errors), 40).run().candidate.recipe.options) == expected


@pytest.mark.parametrize(
    ("share", "budget", "expected"), [(0.7, 30, 0.85), (0.7, 40, 0.7), (0.7, 50, None), (0.05, 30, None)]
)
def test_it_skips_as_much_attention_as_the_budget_allows_where_that_gains(share, budget, expected):
    choice = Search(MadeUpTrials(4, errors_of(), self_attention=share), budget).run()
    assert choice.candidate.settings.sparsity == expected
    assert dict(choice.candidate.recipe.options) == ({"sparse_attention": True} if expected else {})


@pytest.mark.parametrize(
    ("name", "is_measured", "has_rtx", "wanted", "is_sparse", "note"),
    [
        ("sm_89", False, False, None, True, ""),
        ("sm_89", False, True, None, False, "TensorRT-RTX"),
        ("sm_89", False, True, True, True, ""),
        ("sm_100", False, False, None, False, "likely slower"),
        ("sm_100", True, False, None, True, ""),
        ("cpu", True, True, None, True, ""),
        ("cpu", True, True, False, False, ""),
    ],
)
def test_sparsity_is_tried_only_where_it_builds(monkeypatch, name, is_measured, has_rtx, wanted, is_sparse, note):
    monkeypatch.setattr(target, "builds_with_rtx", lambda: has_rtx)
    chosen = Target(name, "ort-cpu", is_measured).with_sparse_attention(wanted)
    choice = Search(MadeUpTrials(4, errors_of(), target=chosen, self_attention=0.7), 30).run()
    assert bool(choice.candidate.settings.sparsity) == is_sparse
    assert [note in text for text in chosen.notes] == [True] * bool(note)


def test_it_backs_off_by_what_the_held_out_prompts_lacked():
    trials = MadeUpTrials(28, errors_of() | {1: 1e-5}, held_out_loss=5)
    choice = (search := Search(trials, 40)).run()
    first, second = search.checked.values()
    assert first.psnr < 40 <= second.psnr
    assert first.cost < choice.cost < 0.5


def test_a_candidate_that_cannot_be_made_is_named_and_passed_over():
    class Refusing(MadeUpTrials):
        def step_cost(self, recipe):
            if "nvfp4" in str(recipe):
                raise TrtAttnError("It would run wider.")
            return super().step_cost(recipe)

    search = Search(Refusing(4, errors_of(nvfp4=0, fp8=0)), 40)
    assert str(search.run().candidate.recipe) == "fp8"
    assert search.notes == ["Could not try nvfp4: It would run wider."]


def test_a_layer_is_kept_for_its_error_per_work():
    gemms = [GemmError(["large"], 0.5, 1000), GemmError(["small"], 0.45, 1), GemmError(["exact"], 0, 1)]
    assert [[gemm.layers for gemm in most_sensitive(gemms, share)] for share in (0.4, 0.9)] == [
        [["small"]],
        [["small"], ["large"]],
    ]


@pytest.mark.parametrize(
    ("local", "arch", "expected"),
    [
        (None, None, ("cpu", "ort-cpu", True, (), ())),
        (None, "sm_89", ("sm_89", "ort-cpu", False, ("fp8", "int8"), ("int8", "fp8"))),
        ("sm_86", "sm_89", ("sm_89", "ort-cuda", False, ("fp8", "int8"), ("int8",))),
        (None, "sm_100", ("sm_100", "ort-cpu", False, ("fp8", "int8", "nvfp4"), ())),
        ("sm_86", None, ("sm_86", "tensorrt", True, ("int8",), ("int8",))),
        ("sm_90a", "sm_90", ("sm_90", "tensorrt", True, ("fp8", "int8"), ("int8", "fp8"))),
        ("sm_89", "sm_120", ("sm_120", "ort-cuda", False, ("fp8", "int8", "nvfp4"), ("int8", "fp8"))),
    ],
)
def test_only_what_the_target_has_and_this_machine_can_judge_is_searched(monkeypatch, local, arch, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: local is not None)
    monkeypatch.setattr(device, "current_gpu", lambda: device.Gpu(0, "a GPU", local, (13, 0)))
    monkeypatch.setattr(target, "lacking_for_tensorrt", lambda: None)
    found = Target.find(arch)
    assert (found.name, found.backend, found.is_measured, found.formats, found.precisions) == expected


def test_the_counted_work_is_pytorchs_own_count():
    model = seeded_flux(num_layers=1, num_single_layers=1).float()
    family = family_for({**model.config, "_class_name": type(model).__name__})
    arguments = family.example_inputs(Size(64, 32), 1, 5, torch.Generator().manual_seed(0))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        products, self_attention = count_products(model, arguments)
    assert self_attention == {8 + 5: products[ATTENTION]}
    flops = counter.get_flop_counts()["Global"]
    assert 2 * products.pop(ATTENTION) == flops[torch.ops.aten.bmm]
    assert 2 * sum(products.values()) == flops[torch.ops.aten.addmm]
