"""The likely cause of a failed check, and what to do. A wrong op is named by the mistake that reproduces its output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trt_attn.comparison.limits import token_errors
from trt_attn.comparison.taps import FP16_MAX
from trt_attn.comparison.weights import Difference
from trt_attn.formats.manifest import StageRecord
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.contract import FlashAttention, Op
from trt_attn.ops.reference import reference

_AGAIN = "Export the model again; if this remains, report it with the --json file."
_ELSEWHERE = "Run trt-attn doctor, and compare on another --backend to see whether the fault follows."
_EXPLAINED = 1 / 3  # A mistake explains an output if it leaves at most this share of the error.
_QUERIES = 16  # enough to tell one mistake in attention from another
_NORMS, _TEXT_NORMS = ("q_weight", "k_weight"), ("txt_q_weight", "txt_k_weight")
_STREAMS, _STREAM_NORMS = ("qkv", "txt_qkv"), tuple(zip(_NORMS, _TEXT_NORMS, strict=True))
# A mistake, and the pairs of FusedQKNormRope's inputs that it exchanges.
_SWAPS: tuple[tuple[Any, ...], ...] = (
    ("the Q and K norm weights are swapped", _NORMS),
    ("the text's Q and K norm weights are swapped", _TEXT_NORMS),
    ("the Q and K norm weights are swapped in both streams", _NORMS, _TEXT_NORMS),
    ("the text and image streams are swapped", _STREAMS, *_STREAM_NORMS),
    ("the text and image streams are swapped", _STREAMS),
    ("the text and image norm weights are swapped", *_STREAM_NORMS),
    ("cos and sin are swapped", ("cos", "sin")),
)

DRIFT = (
    "Each layer so far is right on PyTorch's inputs, but their errors add up faster than PyTorch's own. "
    "Export with --precision BLOCKS=fp32 for the blocks where the error climbs, or with a wider --dtype."
)
BATCH = "The model is right at this batch size, but not in a batch of {0}. Find the layer with --batch {0}."
GLUE = f"This step between blocks joins, splits or adds the wrong tensors. {_AGAIN}"
NOT_REPEATABLE = "This op was exported with --deterministic, but its bits changed {}. " + _ELSEWHERE


def for_weights(difference: Difference, has_loras: bool) -> str:
    how = f"by {difference.error:.2g} times its size" if math.isfinite(difference.error) else "and is not usable"
    sources = "--source and --lora are" if has_loras else "--source is"
    return (
        f"A weight differs from the checkpoint: {difference.key}, most in row {difference.row}, {how}. "
        f"Check that {sources} what was exported; if so the bundle is damaged, so export it again."
    )


def for_promise(name: str, asked: object, found: object) -> str:
    return f"The export asked for {name}={asked}, but the node in model.onnx has {name}={found}. {_AGAIN}"


def for_range(dtype: str, overflow: tuple[str, float] | None, outputs: Sequence[Tensor]) -> str | None:
    """If the trouble is overflow or NaN."""
    if overflow:
        path, largest = overflow
        return f"fp16 overflow: {path} reaches {largest:.3g}, past fp16's {FP16_MAX:.0f}. Export with --dtype bf16."
    if dtype == "fp16" and not all(x.abs().max() < FP16_MAX for x in outputs):
        return "Likely fp16 overflow in a step that PyTorch computes wider. Export with --dtype bf16."
    if not all(x.isfinite().all() for x in outputs):
        return f"The output holds NaN or Inf, although PyTorch's fits {dtype}. {_ELSEWHERE}"
    return None


def for_layer(record: StageRecord, tokens: int) -> str:
    """Its weights and fused ops have passed."""
    if any(each.op.precision == "fp8" for each in record.ops):
        return (
            f"Its attention is as good as fp8 allows, but precision=fp8 is likely too low for it at {tokens:,} tokens. "
            f"Export with --precision {record.path}=fp32, or accept the error with --tolerance."
        )
    passed = "weights and fused ops are" if record.ops else "weights are"
    return (
        f"Its {passed} right, so the fault is in its standard ONNX ops. "
        "If another --backend passes, it is in this runtime; if not, export the model again."
    )


def for_shipped(backend: str) -> str:
    built = "Build the engine again, or try --attention native." if backend == "tensorrt" else _ELSEWHERE
    return f"Each layer is right when run alone, so the fault comes from how the runtime fuses the whole. {built}"


def for_op(op: Op, block: str, inputs: Sequence[Tensor], actual: Sequence[Tensor], exact: Sequence[Tensor]) -> str:
    """`inputs` are in the contract's order."""
    few = _few_wrong_tokens(actual, exact)
    if isinstance(op, FlashAttention):
        q, k, v, *masks = inputs
        masks = [mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1])[:, :, :_QUERIES] for mask in masks]
        inputs, actual, exact = [q[:, :_QUERIES], k, v, *masks], [actual[0][:, :_QUERIES]], [exact[0][:, :_QUERIES]]
        mistakes = _attention_mistakes(op, inputs, actual[0], q)
    else:
        mistakes = _norm_mistakes(op, inputs)
    error = _distance(actual, exact)
    for mistake, outputs in mistakes:
        if _distance(actual, outputs) <= _EXPLAINED * error:
            return f"Its output is what you get when {mistake}. {_AGAIN}"
    if few:
        return f"Its error lies in {few}, as when a kernel mishandles the last tile of a length. {_ELSEWHERE}"
    if isinstance(op, FlashAttention):
        keys = inputs[1].shape[1]
        if op.precision == "fp32" and error <= 4 * torch.finfo(torch.bfloat16).eps:
            return (
                f"precision=fp32 was asked for, but the error, {error:.1e}, is that of 16-bit or TF32 attention, "
                f"too low a precision for {keys:,} keys. Build with --attention plugin, or export the model again."
            )
        if op.precision != "fp32" and error <= (0.5 if op.precision == "fp8" else 0.1):
            return (
                f"precision={op.precision} may be too low for this length, {keys:,} keys. "
                f"Export with --precision {block}=fp32."
            )
    return f"No common mistake explains its output. {_ELSEWHERE} If it does, export the model again."


def _few_wrong_tokens(actual: Sequence[Tensor], exact: Sequence[Tensor]) -> str | None:
    """Too low a precision would show in all of them."""
    by_output = [token_errors(a, b).view(len(b), -1).amax(0) for a, b in zip(actual, exact, strict=True)]
    errors = torch.stack(by_output).amax(0)
    wrong = (errors > 20 * errors.median()).nonzero().flatten().tolist()
    if not 0 < len(wrong) <= len(errors) / 8:
        return None
    return f"token {wrong[0]} alone" if len(wrong) == 1 else f"{len(wrong)} tokens from {wrong[0]} to {wrong[-1]}"


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return max(relative_error(a, b) for a, b in zip(first, second, strict=True))


def _norm_mistakes(op: Any, inputs: Sequence[Tensor]) -> Iterator[tuple[str, list[Tensor]]]:
    halves = "RoPE rotates the two halves of a head, not neighbouring channels"
    yield halves, reference(replace(op, rope="half"), inputs)
    given = dict(zip(op.INPUTS, inputs, strict=False))
    for mistake, *pairs in _SWAPS:
        if all(name in given for pair in pairs for name in pair):
            swapped = given | {a: given[b] for pair in pairs for a, b in (pair, pair[::-1])}
            yield mistake, reference(replace(op, rope="interleaved"), list(swapped.values()))


def _attention_mistakes(
    op: FlashAttention, inputs: Sequence[Tensor], actual: Tensor, all_q: Tensor
) -> Iterator[tuple[str, list[Tensor]]]:
    q, k, v, *masks = inputs
    if masks:
        yield "the mask is dropped", reference(op, [q, k, v])
    yield "attention is causal", reference(replace(op, causal=1), inputs)
    if len(k[0]) == len(all_q[0]) and k.shape[2] == q.shape[2]:
        yield "Q and K are swapped", reference(op, [k[:, :_QUERIES], all_q, v, *masks])
    yield "K and V are swapped", reference(op, [q, v, k, *masks])

    one_head = [x[:, :, :1] for x in (q, k, v)] + [mask[:, :1] for mask in masks]

    def miss(scale: float) -> float:
        return relative_error(actual[:, :, :1], reference(replace(op, scale=scale), one_head)[0])

    right = best = op.scale_for(q.shape[3])
    for step in (2, 2**0.125, 2**0.015625, 2**0.001953125):
        best = min([best * step**power for power in range(-7, 8)], key=miss)
    if abs(best / right - 1) > 0.005:
        yield f"the softmax scale is {best:.3g}, not {right:.3g}", reference(replace(op, scale=best), inputs)
