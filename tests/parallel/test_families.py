"""`fuse` on every family, in inference and in training, against diffusers on one device."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch

import trt_attn
from tests.exporter.models import seeded
from tests.parallel.test_failures import assert_all_refuse
from trt_attn.families import FAMILIES
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_THREE, _FOUR = (_HEADS | {"axes_dims_rope": axes} for axes in ((4, 6, 6), (4, 4, 4, 4)))
CASES = {
    "flux1 with a controlnet": ("flux1", _THREE),
    "flux2": ("flux2", _FOUR),
    "flux3": ("flux3", _FOUR),
    "flux3 with no reference": ("flux3", _FOUR),
    "chroma": ("chroma", _THREE),
    "chroma with a bool mask": ("chroma", _THREE),
    "qwen with a controlnet": ("qwen", _THREE),
    "qwen edit": ("qwen", _THREE | {"zero_cond_t": True}),
    "wan": ("wan", _HEADS),
    "wan from an image": ("wan", _HEADS | {"image_dim": 16, "added_kv_proj_dim": 32}),
}


@cache
def _model(case):
    return seeded(CASES[case][0], torch.float32, **CASES[case][1])


def build(case, size=(80, 48)):
    model, generator = copy.deepcopy(_model(case)), torch.Generator().manual_seed(1)
    inputs = FAMILIES[type(model).__name__](model.config).example_inputs(Size(*size), 2, 7, generator)
    tokens = Size(*size).tokens(16)
    if "controlnet" in case:
        inputs["controlnet_block_samples"] = list(torch.randn(2, 2, tokens, 32, generator=generator))
    elif "no reference" in case:
        del inputs["image_cond_hidden_states"], inputs["image_cond_ids"]
    elif "bool mask" in case:
        inputs["attention_mask"] = inputs["attention_mask"].bool()
    elif case == "qwen edit":
        inputs["hidden_states"] = torch.randn(2, tokens + 4, 64, generator=generator)
        inputs["img_shapes"] = [[(1, *Size(*size).grid(16)), (1, 2, 2)]] * 2
    elif case == "wan from an image":
        inputs["encoder_hidden_states"] = torch.randn(2, 512, 48, generator=generator)
        inputs["encoder_hidden_states_image"] = torch.randn(2, 5, 16, generator=generator)
        inputs["timestep"] = 1000 * torch.rand(2, tokens, generator=generator)
    return model, inputs


def step(model, *calls):
    """The outputs, and the gradients of the weights and of the inputs. Every rank has the whole penalty."""
    names = ("hidden_states", "encoder_hidden_states", "pooled_projections", "controlnet_block_samples")
    given = [inputs[name] for inputs in calls for name in names if name in inputs]
    leaves = [x.requires_grad_() for each in given for x in (each if isinstance(each, list) else [each])]
    weights = [x for x in model.parameters() if x.requires_grad]
    outs = [model(**inputs).sample for inputs in calls]
    loss = sum(out.cos().sum() for out in outs) + sum(x.square().sum() for x in weights) / 1000
    gradients = torch.autograd.grad(loss, weights + leaves)
    return [x.detach() for x in (*outs, torch.cat([x.flatten() for x in gradients[: len(weights)]]))], gradients


def largest_errors(group, case, checkpointed=False, lora=None, **options):
    """Of the outputs and of all the weights' gradients together, and of any one gradient."""
    model, inputs = build(case)
    calls = [inputs, build(case, (32, 48))[1]] if checkpointed else [inputs]
    model.requires_grad_(not lora)
    if checkpointed:
        model.enable_gradient_checkpointing()
    trt_attn.fuse(model, group, **options)
    if lora:  # After a first call, and on Wan's gathered layer too.
        from peft import LoraConfig

        model(**inputs)
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=2, init_lora_weights=False, **lora))
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", None):
        ours = step(model, *calls)
    model.disable_gradient_checkpointing()  # With it, diffusers drops the mask of Chroma's single blocks.
    theirs = step(trt_attn.unfuse(model), *calls)
    return [max(map(relative_error, *pair)) for pair in zip(ours, theirs, strict=True)]


def assert_small(errors):
    assert 0 < errors[0] <= FP32_ERROR
    assert errors[1] <= 10 * FP32_ERROR  # Some sums, such as that for a bias of K, nearly cancel.


def test_every_family_with_a_layout_has_a_case():
    assert {family for family in FAMILIES.values() if family.layout} == {
        FAMILIES[type(_model(case)).__name__] for case in CASES
    }


@pytest.mark.parametrize("case", CASES)
def test_on_one_device(case):
    assert_small(largest_errors(None, case))


@pytest.mark.parametrize("case", ["chroma", "chroma with a bool mask"])
def test_checkpointing_keeps_chromas_mask(case):
    assert_small(largest_errors(None, case, checkpointed=True))


@pytest.mark.parametrize(
    ("size", "options"),
    [(3, {}), (2, {"head_ranks": 2, "checkpointed": True})],
    ids=["ring", "two calls, checkpointed"],
)
@pytest.mark.parametrize("case", CASES)
def test_every_rank_gets_the_whole_output_and_gradients(ranks, case, size, options):
    first, *others = ranks.run(size, largest_errors, case, **options)
    assert_small(first)
    assert others == [first] * (size - 1)


@pytest.mark.parametrize(
    ("case", "lora"),
    [
        ("flux3", {"target_modules": ["to_q", "to_v", "proj_out"]}),
        ("wan", {"target_modules": ["to_q", "to_v", "proj_out"]}),
        ("wan", {"target_modules": ["to_q"], "modules_to_save": ["proj_out", "norm_k"]}),
    ],
    ids=["flux3", "wan", "wan with copied layers"],
)
def test_a_lora_that_is_added_after_fuse(ranks, case, lora):
    for errors in ranks.run(2, largest_errors, case, lora=lora):
        assert_small(errors)


def with_weights_outside(group, apart=False):
    """As in trainers that patch a layer. The weight before the model is each rank's own, and no concern of ours."""
    model, inputs = build("flux2")
    inside, before = (torch.linspace(1, 2, size).requires_grad_() for size in (32, model.config.in_channels))
    inside.data += apart * group.rank()
    model.transformer_blocks[0].attn.to_v.register_forward_hook(lambda _, __, out: out * inside)
    hidden_states = inputs.pop("hidden_states")

    def gradients():
        loss = model(hidden_states * before, **inputs).sample.cos().sum() + group.rank() * before.sum()
        return torch.autograd.grad(loss, [inside, before])

    expected = gradients()
    trt_attn.fuse(model, group)
    return max(map(relative_error, gradients(), expected))


def test_weights_that_are_not_the_models_own_get_whole_gradients(ranks):
    assert max(ranks.run(2, with_weights_outside)) <= FP32_ERROR


def test_such_weights_that_differ_between_ranks_are_refused(ranks):
    assert_all_refuse(ranks.outcomes(2, with_weights_outside, True), "outside the transformer, of shape [32], holds")


def under_ddp(world):
    """Two pairs of ranks. Each pair splits the tokens of one sample."""
    from torch.distributed.device_mesh import init_device_mesh

    model, inputs = build("flux2")
    weights = list(model.requires_grad_().parameters())
    expected = torch.autograd.grad(model(**inputs).sample.cos().mean(), weights)
    trt_attn.fuse(model, init_device_mesh("cpu", (2, 2)).get_group(1))
    own = {name: x if name.endswith("_ids") else x.chunk(2)[world.rank() // 2] for name, x in inputs.items()}
    (wrapped := torch.nn.parallel.DistributedDataParallel(model))(**own).sample.cos().mean().backward()
    return max(relative_error(x.grad, y) for x, y in zip(wrapped.parameters(), expected, strict=True))


def test_under_ddp(ranks):
    assert max(ranks.run(4, under_ddp)) <= 10 * FP32_ERROR


def with_a_seed_for_each_rank(group):
    from peft import LoraConfig

    model, inputs = build("flux2")
    torch.manual_seed(group.rank())
    model.add_adapter(LoraConfig(r=2, target_modules=["to_k"]))
    trt_attn.fuse(model, group)(**inputs).sample.sum().backward()


def test_training_weights_that_differ_between_ranks_is_refused(ranks):
    message = "transformer_blocks.0.attn.to_k.lora_A.default.weight holds other values on rank 1"
    assert_all_refuse(ranks.outcomes(2, with_a_seed_for_each_rank), message)


@pytest.mark.parametrize("case", ["flux3", "wan from an image"])
def test_joined_projections(case):
    model, inputs = build(case)
    expected = model(**inputs).sample
    model.fuse_qkv_projections()
    for name, weight in model.named_parameters():
        weight.data.mul_(torch.nan if "to_v" in name or "add_v_proj" in name else 1)
    assert relative_error(trt_attn.fuse(model)(**inputs).sample, expected) <= FP32_ERROR


@pytest.mark.parametrize("case", ["flux3", "qwen edit", "wan from an image"])
def test_under_autocast(case):
    model, inputs = build(case)
    exact = step(model.requires_grad_(), inputs)[0]
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    theirs, ours = step(model, inputs)[0], step(trt_attn.fuse(model), inputs)[0]
    assert all(relative_error(x, z) <= 2 * relative_error(y, z) for x, y, z in zip(ours, theirs, exact, strict=True))


def with_sharded_weights(group, reshard):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, inputs = build("flux2")
    weights = list(model.requires_grad_().parameters())
    expected = torch.autograd.grad(model(**inputs).sample.cos().sum(), weights)
    for module in (model.transformer_blocks[0], model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=reshard)
    trt_attn.fuse(model, group)(**inputs).sample.cos().sum().backward()
    return max(relative_error(x.grad.full_tensor(), y) for x, y in zip(model.parameters(), expected, strict=True))


def test_training_sharded_weights_over_a_group_is_refused(ranks):
    assert_all_refuse(ranks.outcomes(2, with_sharded_weights, True), "is sharded, by FSDP or tensor parallelism")


def test_weights_that_fsdp_keeps_gathered_get_whole_gradients(ranks):
    assert max(ranks.run(2, with_sharded_weights, False)) <= 10 * FP32_ERROR


def with_a_short_mask(group, case, name):
    model, inputs = build(case)
    trt_attn.fuse(model, group)(**inputs | {name: inputs[name][:, 1:]})


@pytest.mark.parametrize(("case", "name"), [("chroma", "attention_mask"), ("qwen edit", "encoder_hidden_states_mask")])
def test_a_mask_of_the_wrong_length_is_refused(ranks, case, name):
    assert_all_refuse(ranks.outcomes(2, with_a_short_mask, case, name), f"{name} has shape")
