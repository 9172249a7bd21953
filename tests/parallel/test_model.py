"""`fuse` on diffusers' own models, against what they compute without it."""

import copy
import os
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.exporter.models import seeded
from tests.parallel.test_failures import assert_all_refuse
from trt_attn import TrtAttnError, fuse, unfuse
from trt_attn.families import FAMILIES
from trt_attn.ops import torch_ops
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


FAMILY_NAMES = ["flux1", "flux2"]


@cache
def _small(family):
    axes = (4, 6, 6) if family == "flux1" else (4, 4, 4, 4)
    return seeded(family, torch.float32, num_attention_heads=4, attention_head_dim=16, axes_dims_rope=axes)


def build(family, extra=None, text=7, size=(80, 48), dtype=torch.float32):
    """A model, and arguments with 15 image tokens."""
    model, generator = copy.deepcopy(_small(family)), torch.Generator().manual_seed(1)
    inputs = FAMILIES[type(model).__name__](model.config).example_inputs(Size(*size), 2, text, generator)
    image = inputs["hidden_states"].shape[1]
    if extra == "controlnet":
        for name in ("controlnet_block_samples", "controlnet_single_block_samples"):
            inputs[name] = list(torch.randn(2, 2, image, 64, generator=generator))
    elif extra in ("key mask", "full mask"):
        values = torch.randn((2, text + image) if extra == "key mask" else (text + image,) * 2, generator=generator)
        inputs["joint_attention_kwargs"] = {"attention_mask": values > -0.5 if extra == "key mask" else values}
    elif extra == "lora":
        from peft import LoraConfig

        torch.manual_seed(0)
        layers = ["to_q", "add_k_proj", "to_add_out", "to_qkv_mlp_proj"]
        model.add_adapter(LoraConfig(r=2, target_modules=layers, init_lora_weights=False))
        inputs["joint_attention_kwargs"] = {"scale": 0.5}
    elif extra == "joined projections":
        model.fuse_qkv_projections()
    elif extra == "batched ids":
        inputs |= {name: inputs[name].expand(2, -1, -1) for name in ("img_ids", "txt_ids")}
    streams = ("hidden_states", "encoder_hidden_states", "pooled_projections")
    return torch.nn.Module.to(model, dtype), inputs | {
        name: inputs[name].to(dtype) for name in streams if name in inputs
    }


def watched(model, inputs):
    """The output, and the fused ops that ran, with their first input's shape. PyTorch's attention must not run."""
    with (
        mock.patch.object(torch_ops, "call", wraps=torch_ops.call) as call,
        mock.patch("torch.nn.functional.scaled_dot_product_attention", None),
    ):
        out = model(**inputs).sample.detach()
    return out, [(each.args[0], each.args[1][0].shape) for each in call.call_args_list]


def error_of_fused(group, family, extra=None, head_ranks=1, **changes):
    model, inputs = build(family, extra, **changes)
    expected = model(**inputs).sample
    out, calls = watched(fuse(model, group, head_ranks=head_ranks), inputs)
    return relative_error(out, expected), calls


EXTRAS = [
    *(
        (family, extra)
        for family in FAMILY_NAMES
        for extra in (None, "key mask", "full mask", "lora", "joined projections")
    ),
    ("flux1", "controlnet"),
    ("flux2", "batched ids"),
]


@pytest.mark.parametrize(("family", "extra"), EXTRAS)
def test_on_one_device(family, extra):
    error, calls = error_of_fused(None, family, extra)
    assert error <= FP32_ERROR
    assert Counter(op.name for op, _ in calls) == {"FusedQKNormRope": 4, "FlashAttention": 4}


@pytest.mark.parametrize(("size", "head_ranks"), [(2, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize(("family", "extra"), EXTRAS)
def test_over_a_group(ranks, family, extra, size, head_ranks):
    results = ranks.run(size, error_of_fused, family, extra, head_ranks)
    assert all(error <= FP32_ERROR for error, _ in results)
    tokens = [[shape[1] for op, shape in calls if op.name == "FusedQKNormRope"] for _, calls in results]
    assert list(map(sum, zip(*tokens, strict=True))) == [15, 15, 22, 22]  # Each token was on one rank.


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_ranks_without_text_or_any_token(ranks, family):
    assert all(error <= FP32_ERROR for error, _ in ranks.run(4, error_of_fused, family, text=1, size=(48, 16)))


def in_16_bits(group, family, dtype, **options):
    model, inputs = build(family, dtype=dtype, text=21, size=(160, 144))
    return watched(fuse(model, group, **options), inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_in_16_bits_the_error_is_that_of_one_device_and_the_promises_arrive(ranks, family, dtype):
    model, inputs = build(family, dtype=dtype, text=21, size=(160, 144))
    exact = torch.nn.Module.double(model)(**{name: x.double() for name, x in inputs.items()}).sample
    promises = {"precision": "fp32", "deterministic": True}
    alone = in_16_bits(None, family, dtype, **promises)
    for out, calls in [alone, *(ranks.run(size, in_16_bits, family, dtype, **promises)[0] for size in (2, 3, 4))]:
        assert relative_error(out, exact) <= 1.05 * relative_error(alone[0], exact)
        assert {(op.precision, op.deterministic) for op, _ in calls if op.name != "AttentionMerge"} == {("fp32", 1)}


def with_sharded_heads(world, family, degree, overlapping=False):
    from diffusers.hooks import tensor_parallel
    from torch.distributed.device_mesh import init_device_mesh

    model, inputs = build(family)
    expected = model(**inputs).sample
    mesh = init_device_mesh("cpu", (4 // degree, degree), mesh_dim_names=("tokens", "heads"))
    with mock.patch.object(tensor_parallel, "_SUPPORTED_TP_DEVICES", ("cpu",)):  # diffusers lists only accelerators.
        tensor_parallel.apply_tensor_parallel(model, SimpleNamespace(_mesh=mesh["heads"]), model._tp_plan)
    group = world if overlapping else mesh.get_group("tokens") if degree < 4 else None
    with torch.no_grad():
        out, calls = watched(fuse(model, group), inputs)
    return relative_error(out, expected), [op.num_heads for op, _ in calls if op.name == "FusedQKNormRope"]


@pytest.mark.parametrize("degree", [4, 2], ids=["alone", "with a ring"])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_norm_and_rope_stay_fused_under_tensor_parallelism(ranks, family, degree):
    for error, heads in ranks.run(4, with_sharded_heads, family, degree):
        assert error <= FP32_ERROR
        assert heads == [4 // degree] * 4


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_ranks_that_split_the_heads_cannot_split_the_tokens(ranks, family):
    assert_all_refuse(ranks.outcomes(4, with_sharded_heads, family, 2, True), "split the heads by tensor parallelism")


def test_sequential_offloading():
    from accelerate import cpu_offload

    model, inputs = build("flux1")
    expected = fuse(model)(**inputs).sample
    assert torch.equal(cpu_offload(model, torch.device("cpu"))(**inputs).sample, expected)


def painted(group):
    from tests.runtime.pipelines import pipeline

    pipe = pipeline("flux1").to(torch.float32)
    settings = {"width": 80, "height": 48, "num_inference_steps": 2, "max_sequence_length": 9, "output_type": "pt"}
    images = [pipe("a boat", generator=torch.manual_seed(0), **settings).images]
    fuse(pipe.transformer, group)
    return *images, pipe("a boat", generator=torch.manual_seed(0), **settings).images


def test_in_a_stock_pipeline(ranks):
    assert all(0 < relative_error(ours, theirs) <= FP32_ERROR for theirs, ours in ranks.run(2, painted))


def compiled_and_eager(group, across_ranks):
    model, inputs = build("flux2")
    del model.transformer_blocks[1:], model.single_transformer_blocks[1:]
    group = group if across_ranks else None
    hidden_states = inputs.pop("hidden_states")
    traced = []

    def backend(graph, _):
        traced.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward

    compiled = torch.compile(fuse(model, group), fullgraph=group is None, backend=backend)
    out, count = compiled(hidden_states, **inputs, return_dict=False)[0], len(traced)
    compiled(hidden_states, **inputs, return_dict=False)
    assert len(traced) == count and any("fused_qk_norm_rope" in name for name in traced)
    with pytest.raises(TrtAttnError, match="unfuse got a OptimizedModule"):
        unfuse(compiled)
    return out, model(hidden_states, **inputs).sample


@pytest.mark.parametrize("across_ranks", [False, True])
def test_under_torch_compile(ranks, across_ranks):
    """Tracing is slow, and the same in a group of any size."""
    assert torch.equal(*ranks.run(1, compiled_and_eager, across_ranks)[0])


def bad_call(group, how):
    odd = group.rank() == 1
    model, inputs = build("flux1", "lora" if odd and how == "lora" else "key mask" if how == "mask values" else None)
    fuse(model, group, deterministic=odd and how == "option")
    if how == "forward":
        return model.forward(**inputs)
    inputs["hidden_states"].requires_grad_(odd and how == "input gradient")
    model.proj_out.requires_grad_(odd and how == "weight gradient")
    if how == "cache":
        from diffusers import FirstBlockCacheConfig

        model.enable_cache(FirstBlockCacheConfig())
    if odd and how == "processor":
        model.set_attn_processor(_small("flux1").attn_processors)
    if odd and how == "seed":
        inputs["hidden_states"] = torch.randn_like(inputs["hidden_states"])
    if odd and how == "size":
        inputs = build("flux1", size=(80, 64))[1]
    if how == "mask":
        inputs["joint_attention_kwargs"] = {"attention_mask": torch.ones(2, 7)}
    if how == "mask device":
        inputs["joint_attention_kwargs"] = {"attention_mask": torch.ones(2, 22, device="meta")}
    if how == "lora":
        inputs.pop("joint_attention_kwargs", None)
    if odd and how == "mask values":
        inputs["joint_attention_kwargs"]["attention_mask"][1, 3] ^= True
    if odd and how == "one word":
        inputs["encoder_hidden_states"][1, 5].neg_()
    if odd and how in inputs:
        inputs[how] = inputs[how] * (-1 if how == "pooled_projections" else 1.01)
    if odd and how == "one cache":
        from diffusers import TaylorSeerCacheConfig

        model.enable_cache(TaylorSeerCacheConfig())
    with torch.autocast("cpu", enabled=odd and how == "autocast"):
        return model(**inputs)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("option", "disagree on deterministic"),
        ("size", "disagree on hidden_states (fp32 [2, 15, 64] on rank 0; fp32 [2, 20, 64] on rank 1)"),
        ("seed", "hidden_states holds other values on rank 1"),
        ("one word", "encoder_hidden_states holds other values on rank 1"),
        ("mask values", "attention_mask holds other values on rank 1"),
        *((name, f"{name} holds other values") for name in ("timestep", "guidance", "img_ids", "pooled_projections")),
        ("lora", "disagree on the LoRAs ([] on rank 0; [['default', 4.0]] on rank 1)"),
        ("autocast", "disagree on autocast"),
        ("one cache", "disagree on the cache"),
        ("mask device", "attention_mask is on meta"),
        ("processor", "transformer_blocks.0.attn now uses FluxAttnProcessor"),
        ("mask", "mask has shape [2, 7], expected one that broadcasts"),
        ("cache", "FirstBlockCache would skip different blocks on each rank"),
        ("forward", "The sequence was not split"),
        ("input gradient", "disagree on the inputs that require one"),
        ("weight gradient", "disagree on the weights that require a gradient (0 on rank 0; 2 on rank 1)"),
    ],
)
def test_every_rank_refuses(ranks, how, message):
    assert_all_refuse(ranks.outcomes(2, bad_call, how), message)


def with_other_weights(group, change, calls_before):
    model, inputs = build("flux1")
    fuse(model, group)
    for _ in range(calls_before):
        model(**inputs)
    if group.rank() == 1:
        for name, weight in model.named_parameters():
            if "attn.to_" in name and weight.ndim == 2:
                weight.data *= 1 + change  # As PEFT merges, which autograd's version counters do not see.
    return model(**inputs).sample


@pytest.mark.parametrize("calls_before", [0, 2])
def test_frozen_weights_that_differ_between_ranks_are_refused(ranks, calls_before):
    assert_all_refuse(ranks.outcomes(2, with_other_weights, 0.03, calls_before), "weight holds other values on rank 1")


def test_weights_that_differ_by_a_rounding_are_not_refused(ranks):
    assert torch.equal(*ranks.run(2, with_other_weights, 2**-8, 0))


def test_fusing_again_replaces_and_unfuse_restores():
    model, inputs = build("flux2")
    before, expected = model.attn_processors, model(**inputs).sample
    _, calls = watched(fuse(fuse(model), deterministic=True), inputs)
    assert [op.deterministic for op, _ in calls] == [1] * 8
    with pytest.raises(TrtAttnError, match="kv_cache_mode is 'extract'"):
        model(**inputs, kv_cache_mode="extract")
    assert unfuse(model).attn_processors == before
    assert torch.equal(model(**inputs).sample, expected)


def test_what_cannot_be_fused_is_refused_and_left_alone():
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    plain, adapted, parallel = (build("flux1")[0] for _ in range(3))
    adapted.transformer_blocks[1].attn.set_processor(FluxIPAdapterAttnProcessor(64, 48))
    parallel._parallel_config = ParallelConfig(ContextParallelConfig(ring_degree=2))
    for model, options, message in [
        (adapted, {"group": "unread"}, "transformer_blocks.1.attn uses FluxIPAdapterAttnProcessor.*unload_ip_adapter"),
        (parallel, {}, "already has diffusers' context parallelism"),
        (plain, {"head_ranks": 2}, "head_ranks is 2, but there is no group"),
        (plain, {"precision": "tf32"}, "Unknown precision 'tf32'"),
    ]:
        before = model.attn_processors
        with pytest.raises(TrtAttnError, match=message):
            fuse(model, **options)
        assert model.attn_processors == before
    with pytest.raises(
        TrtAttnError, match="fuse got a Linear, expected a transformer of diffusers, such as FluxTransformer2DModel"
    ):
        fuse(plain.proj_out)


def test_the_sample_under_torchrun(shared_checkpoint):
    sample = Path(__file__).parents[2] / "samples" / "context_parallel.py"
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        sample,
        shared_checkpoint,
        "128",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", *launch]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (difference,) = re.findall(r"2 ranks differ from diffusers on one device by (.+)", result.stdout)
    assert 0 < float(difference) < 2 * torch.finfo(torch.bfloat16).eps
