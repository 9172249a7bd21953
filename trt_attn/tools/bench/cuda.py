"""The CUDA kernels in bf16, beside PyTorch's fused attention, `torch.compile`, a plain copy and TensorRT's own ops."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trt_attn import progress
from trt_attn.backends.tensorrt.attention_options import LAUNCHERS, AttentionBuildOptions
from trt_attn.backends.tensorrt.backend import build_runner, fixed_profile
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.backends.timing import cuda_event_timer, median_seconds
from trt_attn.errors import RequirementError
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.attributes import node_attributes
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.dtypes import spec_of
from trt_attn.ops.nodes import single_node_model
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.qk_norm_rope import FLUX_ROPE as ROPE
from trt_attn.ops.sparse_attention import sparsity_input
from trt_attn.ops.torch_ops import call
from trt_attn.plugins.cuda import attention, device, selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target
from trt_attn.plugins.pytorch import run_variant
from trt_attn.tools.bench import training
from trt_attn.tools.bench.inputs import attention_inputs, rope_bytes, rope_inputs
from trt_attn.tools.bench.results import Ratio, Results, attention_flops

TOKENS = (1536, 4608, 16896)
_ROUNDS = 25
_OURS, _MMA, _FP8, _FP32, _DETERMINISTIC = (
    f"trt-attn{suffix}" for suffix in ("", ", mma.sync", ", fp8", ", fp32", ", deterministic")
)
_KEY_MASK, _COMPILED = f"{_OURS}, key mask", "torch.compile, then cuDNN"
_CUDNN, _FLASH, _SAGE = "PyTorch cuDNN", "PyTorch flash", "SageAttention"
_SPARSITY, _SPARSE_FROM = 0.75, 16384  # The target holds from that many tokens on.
_INT8, _SPARSE, _SPARSE_INT8 = (f"{_OURS}, {name}" for name in ("int8", "75% sparse", "75% sparse, int8"))
_INT8_TARGETS = {"sm_80": 1.3, "sm_89": 2.5}  # against FlashAttention-2, on an A100 and an RTX 4090
_BACKENDS = {
    _CUDNN: SDPBackend.CUDNN_ATTENTION,
    _FLASH: SDPBackend.FLASH_ATTENTION,
    "PyTorch efficient": SDPBackend.EFFICIENT_ATTENTION,
}

Runs = dict[str, Callable[[], Any]]
Claim = tuple[str, str, float]  # ours, the peer, and how many times faster ours should be


def run(token_counts: Sequence[int]) -> Results:
    gpu = device.gpus()[torch.cuda.current_device()]
    results = Results(f"{gpu.name}, bf16", "CUDA events, cold cache, median of interleaved rounds.")
    if no_tensorrt := lacking_for_tensorrt():
        results.notes.append(f"No engines were timed: {no_tensorrt}.")
    with torch.cuda.stream(torch.cuda.Stream()):  # On the default stream TensorRT synchronises.
        for tokens in token_counts:
            measure = partial(_measure, results, tokens)
            measure("attention", _attention_runs(tokens, gpu), attention_flops(tokens), _claims(tokens, gpu))
            _measure_backward(results, tokens)
            inputs = rope_inputs(tokens, torch.bfloat16, "cuda")
            measure("norm + RoPE", _rope_runs(inputs), rope_bytes(inputs), [(_OURS, "copy", 0.85)])
            if runs := _pair_runs(inputs, gpu):
                measure("both, as one", runs, attention_flops(tokens), [(_OURS, _COMPILED, 1.1)])
            if not no_tensorrt:
                try:
                    measure("both, in an engine", _engine_runs(inputs), attention_flops(tokens), [])
                except RequirementError as error:  # The other timings stand.
                    results.notes.append(f"No engines were timed at {tokens:,} tokens: {error}")
    return results


def _claims(tokens: int, gpu: device.Gpu) -> list[Claim]:
    claims = [(_MMA, _FLASH, 1), (_DETERMINISTIC, _OURS, 1 / 1.03), (_FP32, _MMA, 0.5)]
    claims += [(_INT8, _FLASH, _INT8_TARGETS.get(gpu.arch, 1)), (_INT8, _SAGE, 1)]
    if gpu.arch == "sm_90a":
        claims += [(_OURS, _CUDNN, 1), (_FP8, _OURS, 1.35), (_KEY_MASK, _OURS, 0.97)]
    if tokens >= _SPARSE_FROM:
        claims.append((_SPARSE, _CUDNN, 2))
    return claims


def _measure(
    results: Results, tokens: int, op: str, runs: Runs, work: int, claims: Sequence[Claim]
) -> dict[str, float]:
    with progress.task(f"Timing {op} at {tokens:,} tokens"):
        for name in [name for name in runs if not name.startswith(_OURS)]:
            try:
                runs[name]()
            except (RuntimeError, ImportError, ValueError) as error:  # A peer may not be built for this GPU.
                results.notes.append(f"{name} did not run at {tokens:,} tokens: {str(error).splitlines()[0]}")
                del runs[name]
        seconds = median_seconds(runs, cuda_event_timer(), _ROUNDS)
    results.add(op, tokens, seconds, work)
    for ours, peer, wanted in claims:
        if ours in seconds and peer in seconds:
            results.ratios.append(Ratio(f"{op}: {ours} against {peer}", tokens, seconds[peer] / seconds[ours], wanted))
    return seconds


def _measure_backward(results: Results, tokens: int) -> None:
    """Time the backward passes. A PyTorch backend with no deterministic backward pass raises, which becomes a note."""
    runs: Runs = {_DETERMINISTIC: training.ours(tokens, torch.bfloat16, "cuda").backward}
    for name, backend in _BACKENDS.items():
        for label, deterministic in ((name, False), (f"{name}, deterministic", True)):
            runs[label] = training.pytorchs(tokens, torch.bfloat16, "cuda", backend, deterministic).backward
    seconds = _measure(results, tokens, "backward", runs, training.backward_flops(tokens), [])
    ours = seconds.pop(_DETERMINISTIC)
    if peers := [median for name, median in seconds.items() if name.endswith("deterministic")]:
        results.ratios.append(Ratio("backward, against the fastest deterministic peer", tokens, min(peers) / ours, 1))


def _attention_runs(tokens: int, gpu: device.Gpu) -> Runs:
    inputs = attention_inputs(tokens, torch.bfloat16, "cuda")
    specs, target, op = [spec_of(tensor) for tensor in inputs], Target.of(gpu.arch), FlashAttention()
    mma = next(
        selfcheck.passing(
            op, specs, [variant for variant in plan(op, specs, target) if variant.file == "attention_mma.cu"], gpu
        )
    )
    sparse_inputs = [*inputs, sparsity_input(_SPARSITY, (0, 0), inputs[1])]
    runs: Runs = {
        _OURS: partial(call, FlashAttention(), inputs),
        _DETERMINISTIC: partial(call, FlashAttention(deterministic=1), inputs),
        _KEY_MASK: partial(call, op, [*inputs, inputs[0].new_ones(1, 1, 1, tokens, dtype=torch.bool)]),
        _MMA: partial(run_variant, mma, inputs, [torch.empty_like(inputs[0])]),
        _FP32: partial(call, FlashAttention(precision="fp32"), inputs),
        _SPARSE: partial(call, SparseAttention(), sparse_inputs),
        _CUDNN: partial(_sdpa, SDPBackend.CUDNN_ATTENTION, inputs),
        _FLASH: partial(_sdpa, SDPBackend.FLASH_ATTENTION, inputs),
    }
    for name, precision in ((_FP8, "fp8"), (_INT8, "int8")):  # Each time includes the kernels that run first.
        if not attention.why_not_8_bits(quantized := FlashAttention(precision=precision), specs, target):
            runs[name] = partial(call, quantized, inputs)
    if _INT8 in runs:
        runs[_SPARSE_INT8] = partial(call, SparseAttention(precision="int8"), sparse_inputs)
    if find_spec("sageattention"):
        runs[_SAGE] = partial(_sage, [x.clone() for x in inputs])  # Its version 1 changes K in place.
    return runs


def _sdpa(backend: SDPBackend, inputs: Sequence[Tensor]) -> Tensor:
    with sdpa_kernel(backend):
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def _sage(inputs: Sequence[Tensor]) -> Tensor:
    return import_module("sageattention").sageattn(*inputs, tensor_layout="NHD")


def _unfused(*tensors: Tensor) -> list[Tensor]:
    return [x.to(tensors[0].dtype) for x in ROPE.reference(tensors, torch.float32)]


def _pair_runs(inputs: list[Tensor], gpu: device.Gpu) -> Runs:
    """The runs that time norm + RoPE and attention together. Empty if no kernel runs the two ops as one."""
    op, specs = NormRopeAttention.of(ROPE, FlashAttention()), [spec_of(tensor) for tensor in inputs]
    assert op is not None
    if not (
        sound := [
            variant for variant in plan(op, specs, Target.of(gpu.arch)) if selfcheck.passes(op, specs, variant, gpu)
        ]
    ):
        return {}
    compiled = torch.compile(_unfused, dynamic=False)
    return {
        _OURS: partial(run_variant, sound[0], inputs, [inputs[0].new_empty(op.outputs(specs)[0].shape)]),
        f"{_OURS}, apart": lambda: call(FlashAttention(), call(ROPE, inputs)),
        _COMPILED: lambda: _sdpa(SDPBackend.CUDNN_ATTENTION, compiled(*inputs)),
    }


def _rope_runs(inputs: list[Tensor]) -> Runs:
    source = torch.empty(rope_bytes(inputs) // 2, dtype=torch.uint8, device="cuda")
    return {
        _OURS: partial(call, ROPE, inputs),
        "torch.compile": partial(torch.compile(_unfused, dynamic=False), *inputs),
        "copy": partial(torch.empty_like(source).copy_, source),
    }


def attention_block(inputs: Sequence[Tensor]) -> ir.Model:
    """A model of QK-norm + RoPE followed by attention."""
    model = single_node_model(ROPE, [spec_of(tensor) for tensor in inputs])
    qkv, attributes = list(model.graph.outputs), node_attributes(FlashAttention(precision="bf16"), 3)
    out = ir.val("out", qkv[0].dtype, qkv[0].shape)
    ir.node("FlashAttention", qkv, attributes, domain=DOMAIN, outputs=[out], name="FlashAttention", graph=model.graph)
    model.graph.outputs[:] = [out]
    return model


def _engine_runs(inputs: list[Tensor]) -> Runs:
    feed = dict(zip(ROPE.INPUTS, inputs, strict=True))
    toolchain = full_tensorrt("Timing engines", "")
    with_plugins = {f"{_OURS}, {launcher}": AttentionBuildOptions("plugin", launcher) for launcher in LAUNCHERS}
    runs: Runs = {}
    for name, build_options in (with_plugins | {"no plugins": AttentionBuildOptions("stock", None)}).items():
        runner = build_runner(attention_block(inputs), fixed_profile(feed), toolchain, build_options)
        runner.infer(feed)
        runs[name] = runner.repeat
    return runs
