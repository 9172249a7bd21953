"""`fuse` on the families whose calls are learned, and on classes with no family, against the unfused model."""

import copy
import logging
import pickle
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import diffusers
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests import tiny_pipelines
from tests.exporter.models import seeded
from tests.seeded_models import seeding
from tests.transformer_classes import judge
from trt_attn import ForecastConfig, TrtAttnError, fuse, unfuse
from trt_attn.families import family_for
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.parallel.redirect import _warn_once
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow

_TWO = {"prompt": ["a red boat", "a very long green boat on a calm blue lake"]}
# For each pipeline: a call with masks or references, and whether norm and RoPE are fused too.
CASES = {
    "z_image": (_TWO | {"max_sequence_length": 64}, True),
    "qwen21": (_TWO | {"image": tiny_pipelines.picture()}, False),
    "krea2": (_TWO, True),
    "sd3": ({}, True),
    "ltx2": ({}, False),
    "minimax_h3": ({"image": tiny_pipelines.picture()}, True),
    "hunyuan_video15": ({}, True),
    "wan_vace": ({}, True),
    "klein_kv": ({"image": tiny_pipelines.picture()}, False),
}


@cache
def _pipeline(name):
    pipe = tiny_pipelines.pipeline(name)
    if name == "hunyuan_video15":  # It pads to 2,000 tokens.
        pipe.tokenizer_max_length, pipe.tokenizer_2_max_length, pipe.vision_num_semantic_tokens = 450, 16, 4
    return pipe


@pytest.fixture
def pipe(name):
    yield _pipeline(name)
    unfuse(_pipeline(name).transformer)


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls[getattr(func, "__name__", "")] += 1
        return func(*args, **kwargs or {})


@contextmanager
def recording(model):
    calls = []
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        yield calls


def run(name, pipe, **changes):
    return tree_leaves(
        tiny_pipelines.run(name, pipe, **copy.deepcopy(CASES[name][0]) | changes)
    )  # Z-Image edits its prompts.


def outputs_and_gradients(model, args, kwargs):
    with Counting() as counting:
        outputs = [x for x in tree_leaves(model(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    gradients = torch.autograd.grad(sum(x.cos().sum() for x in outputs), [*model.parameters()], materialize_grads=True)
    return torch.cat([x.flatten() for x in outputs]), torch.cat([x.flatten() for x in gradients]), counting.calls


def assert_fuses(model, args, kwargs, with_norm):
    expected, expected_gradients, before = outputs_and_gradients(model, args, kwargs)
    kinds = [type(module) for module in model.modules()]
    out, gradients, calls = outputs_and_gradients(fuse(model), args, kwargs)
    assert 0 < relative_error(out, expected) <= FP32_ERROR
    assert relative_error(gradients, expected_gradients) <= FP32_ERROR
    assert (calls["flash_attention"], calls["scaled_dot_product_attention"]) == (
        before["scaled_dot_product_attention"],
        0,
    )
    assert bool(calls["fused_qk_norm_rope"]) == with_norm
    if model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
        assert relative_error(outputs_and_gradients(model, args, kwargs)[1], expected_gradients) <= FP32_ERROR
        model.disable_gradient_checkpointing()
    assert torch.equal(outputs_and_gradients(unfuse(model), args, kwargs)[0], expected)
    assert [type(module) for module in model.modules()] == kinds


@pytest.mark.parametrize("name", CASES)
def test_the_pipeline_and_the_gradients_of_its_call(name, pipe):
    with recording(pipe.transformer) as calls:
        expected = run(name, pipe)
    args, kwargs = calls[0]
    if name == "qwen21":  # A cache is for inference.
        kwargs = kwargs | {"kv_cache": None, "kv_cache_mode": None}
    assert_fuses(pipe.transformer, args, kwargs, CASES[name][1])
    fuse(pipe.transformer, deterministic=True)
    torch.testing.assert_close(run(name, pipe), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_forecast_step_continues_the_line_of_its_own_branch(name, pipe):
    model, outputs = fuse(pipe.transformer), []
    model.enable_cache(ForecastConfig(ratio=2))
    forecaster, forecast = model.step_cache, model.step_cache.run

    def keep(*arguments):
        before, output = forecaster.skipped, forecast(*arguments)
        tensors = [x.flatten() for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
        outputs.append((forecaster.skipped > before, torch.cat(tensors)))
        return output

    try:
        with mock.patch.object(forecaster, "run", keep):
            run(name, pipe, num_inference_steps=6 + (name == "minimax_h3"))
    finally:
        model.disable_cache()
    times, branches = pipe.scheduler.timesteps.double(), len(outputs) // 6
    # A step that fills the K/V cache starts no line.
    skipped = [2, 4] if name in ("qwen21", "klein_kv") else [1, 3, 5]
    for branch in range(branches):
        flags, values = zip(*outputs[branch::branches], strict=True)
        assert [step for step, flag in enumerate(flags) if flag] == skipped
        first, second, step = skipped[-1] - 3, skipped[-1] - 1, skipped[-1]
        share = (times[step] - times[first]) / (times[second] - times[first])
        assert relative_error(values[step], values[first].lerp(values[second], share.item())) < 1e-4


def pixart(**changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 8}
    with seeding():
        model = diffusers.PixArtTransformer2DModel(**sizes, num_layers=2, sample_size=8, **changes).eval()
        inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 8)}
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    return model, inputs | {"timestep": torch.tensor([700, 300]), "encoder_attention_mask": mask, "return_dict": False}


def test_a_class_with_no_family():
    model, inputs = pixart()
    assert_fuses(model, (), inputs, with_norm=False)


# The first two use flex attention. In the third, PyTorch's own two attention kernels differ by 1e-4.
_NOT_JUDGED = ("AnyFlowFARTransformer3DModel", "Kandinsky6SRTransformer3DModel", "SanaWMTransformer3DModel")


@pytest.mark.parametrize("kind", [kind for kind in judge.CASES if kind not in _NOT_JUDGED])
@torch.no_grad()
def test_every_call_of_pytorchs_attention_is_fused_in_every_class(kind):
    model, results = judge.CASES[kind].model(kind), []
    for prepare in (unfuse, fuse):
        with Counting() as counting:
            outputs = tree_leaves(prepare(model)(**judge.CASES[kind].call((2, 2, 4, 6, 7))))
        results.append((torch.cat([x.flatten() for x in outputs if isinstance(x, torch.Tensor)]), counting.calls))
    (expected, before), (out, calls) = results
    assert relative_error(out, expected) <= 2e-5
    assert calls["flash_attention"] == before["scaled_dot_product_attention"] > 0
    assert not calls["scaled_dot_product_attention"]


def test_sd3_without_a_norm():
    inputs = {"encoder_hidden_states": torch.randn(1, 5, tiny_pipelines.TEXT), "pooled_projections": torch.randn(1, 16)}
    inputs |= {"timestep": torch.tensor([700.0]), "return_dict": False}
    assert_fuses(tiny_pipelines.transformer("sd3", qk_norm=None), (torch.randn(1, 16, 4, 6),), inputs, with_norm=False)


def test_an_ip_adapters_processor_keeps_its_own_code():
    model = seeded("flux1", torch.float32, ip_adapters=1, num_attention_heads=1, num_layers=1, num_single_layers=1)
    family = family_for({"_class_name": type(model).__name__, **model.config})
    inputs = family.example_inputs(Size(32, 48), 1, 5, torch.Generator().manual_seed(0))
    embeds = torch.randn(1, 1, model.encoder_hid_proj.image_projection_layers[0].image_embeds.in_features)
    options = {"joint_attention_kwargs": {"ip_adapter_image_embeds": [embeds]}}
    expected = model(**inputs, **copy.deepcopy(options)).sample
    with Counting() as counting:
        assert relative_error(fuse(model)(**inputs, **options).sample, expected) <= FP32_ERROR
    assert (counting.calls["flash_attention"], counting.calls["fused_qk_norm_rope"]) == (3, 1)


def test_copies_and_compiled_models_stay_fused_and_an_interrupt_leaves_nothing_behind():
    model, inputs = pixart()
    unfused = model(**inputs)[0]
    expected = fuse(model)(**inputs)[0]
    assert not torch.equal(expected, unfused)
    attention = model.transformer_blocks[0].attn1
    assert type(pickle.loads(pickle.dumps(attention))) is type(attention)
    assert torch.equal(copy.deepcopy(model)(**inputs)[0], expected)
    compiled = torch.compile(attention, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x := torch.randn(1, 4, 32)), attention(x))

    def interrupt(*_):
        raise KeyboardInterrupt

    with attention.to_q.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**inputs)
    assert torch.equal(pixart()[0](**inputs)[0], unfused)


def test_attention_that_the_fused_op_cannot_reach_is_named(caplog):
    model, inputs = pixart()
    model.transformer_blocks[1].attn1.set_processor(diffusers.models.attention_processor.AttnProcessor())
    with pytest.raises(TrtAttnError, match=r"transformer_blocks.1.attn1 \(AttnProcessor\) does not call"):
        fuse(model, precision="fp32")(**inputs)
    _warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "trt_attn"):
        fuse(model)(**inputs)
    assert "AttnProcessor does not call" in caplog.text


@pytest.mark.parametrize("name", ["ltx2"])
def test_another_backend_and_a_group_are_refused_by_name(name, pipe):
    with pytest.raises(TrtAttnError, match="LTX2VideoTransformer3DModel cannot be split over ranks"):
        fuse(pipe.transformer, "unread")
    fuse(pipe.transformer)
    with diffusers.attention_backend("flex"), pytest.raises(TrtAttnError, match="attention backend 'flex'"):
        run(name, pipe)
