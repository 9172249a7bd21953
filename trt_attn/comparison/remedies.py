"""The likely cause of a failed check, and what to do. A wrong op is named by the mistake that reproduces its output."""

import math
import shlex
from collections.abc import Sequence

import torch
from torch import Tensor

from trt_attn.comparison.report_data import AttentionCost, Cost, ImageResult, show_psnr
from trt_attn.comparison.taps import FP16_MAX
from trt_attn.comparison.tolerances import TIMES_PYTORCH, token_errors
from trt_attn.comparison.weights import Difference
from trt_attn.formats.manifest import LinearRecord, StageRecord
from trt_attn.formats.tuning import Skipping
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.contract import EIGHT_BITS, Op

_AGAIN = "Export the model again; if this remains, report it with the --json file."
_ELSEWHERE = "Run trt-attn doctor, and compare on another --backend to see whether the fault follows."
_MAX_UNEXPLAINED = 1 / 3  # A mistake explains an output if it leaves at most this share of the error.
_ROUNDING_DB = 20 * math.log10(TIMES_PYTORCH)  # An image may have as many times PyTorch's error as a layer.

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
        f"Check that {sources} what was exported; if so, export it again, and report a difference that stays."
    )


def for_promise(name: str, asked: object, found: object) -> str:
    return f"The export asked for {name}={asked}, but the node in model.onnx has {name}={found}. {_AGAIN}"


def for_range(dtype: str, overflow: tuple[str, float] | None, outputs: Sequence[Tensor]) -> str | None:
    """The remedy for overflow or NaN, or None if there is neither."""
    if overflow:
        path, largest = overflow
        return f"fp16 overflow: {path} reaches {largest:.3g}, past fp16's {FP16_MAX:.0f}. Export with --dtype bf16."
    if dtype == "fp16" and not all(x.abs().max() < FP16_MAX for x in outputs):
        return "Likely fp16 overflow in a step that PyTorch computes wider. Export with --dtype bf16."
    if not all(x.isfinite().all() for x in outputs):
        return f"The output holds NaN or Inf, although PyTorch's fits {dtype}. {_ELSEWHERE}"
    return None


def for_layer(record: StageRecord, joined: bool) -> str:
    """The remedy for a failed layer whose weights and fused ops passed. `joined` is from `Backend.joins_pairs`."""
    if joined:
        return (
            "Its weights, and each fused op alone, are right. The fault is in the kernel that runs QK-norm + RoPE and "
            "attention as one, or in its standard ONNX ops. Build with --launcher aot, which keeps the two apart."
        )
    passed = "weights and fused ops are" if record.ops else "weights are"
    return (
        f"Its {passed} right, so the fault is in its standard ONNX ops. "
        "If another --backend passes, it is in this runtime; if not, export the model again."
    )


def for_linear(record: LinearRecord) -> str:
    """The remedy for a quantised GEMM that failed although its codes and scales passed."""
    how = "for each token" if record.input_scale is None else f"by {record.input_scale:.6g}"
    return (
        f"Its {record.format} weights are right, so the fault is in its product or its activations, which the "
        f"manifest scales {how}. If another --backend passes, it is in this runtime; if not, export the model again."
    )


def for_shipped(backend: str) -> str:
    built = "Build the engine again, or try --attention native." if backend == "tensorrt" else _ELSEWHERE
    return f"Each layer is right when run alone, so the fault comes from how the runtime fuses the whole. {built}"


def for_op(op: Op, block: str, inputs: Sequence[Tensor], actual: Sequence[Tensor], reference: Sequence[Tensor]) -> str:
    """The remedy for a failed fused op. `inputs` are in the contract's order."""
    for mistake, outputs in op.likely_mistakes(inputs, actual):
        produced, correct = ([x[:, : outputs[0].shape[1]] for x in tensors] for tensors in (actual, reference))
        if _distance(produced, outputs) <= _MAX_UNEXPLAINED * _distance(produced, correct):
            return f"Its output is what you get when {mistake}. {_AGAIN}"
    if few := _few_wrong_tokens(actual, reference):
        return f"Its error lies in {few}, as when a kernel mishandles the last tile of a length. {_ELSEWHERE}"
    if op.ROUNDS_OPERANDS:
        error, keys = _distance(actual, reference), inputs[1].shape[1]
        if op.precision == "fp32" and error <= 4 * torch.finfo(torch.bfloat16).eps:
            return (
                f"precision=fp32 was asked for, but the error, {error:.1e}, is that of 16-bit or TF32 attention, "
                f"too low a precision for {keys:,} keys. Build with --attention plugin, or export the model again."
            )
        if op.precision != "fp32" and error <= (0.5 if op.precision in EIGHT_BITS else 0.1):
            return (
                f"precision={op.precision} may be too low for this length, {keys:,} keys. "
                f"Export with --precision {block}=fp32."
            )
    return f"No common mistake explains its output. {_ELSEWHERE} If it does, export the model again."


def _few_wrong_tokens(actual: Sequence[Tensor], reference: Sequence[Tensor]) -> str | None:
    """Names the wrong tokens if they are few, which rules out low precision as the cause."""
    by_output = [token_errors(a, b).view(len(b), -1).amax(0) for a, b in zip(actual, reference, strict=True)]
    errors = torch.stack(by_output).amax(0)
    wrong = (errors > 20 * errors.median()).nonzero().flatten().tolist()
    if not 0 < len(wrong) <= len(errors) / 8:
        return None
    return f"token {wrong[0]} alone" if len(wrong) == 1 else f"{len(wrong)} tokens from {wrong[0]} to {wrong[-1]}"


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return max(relative_error(a, b) for a, b in zip(first, second, strict=True))


def for_images(
    images: Sequence[ImageResult],
    min_psnr: float | None,
    quantized: bool = False,
    cost: Cost | None = None,
    skipping: Skipping | None = None,
    attention: Sequence[AttentionCost] = (),
) -> str | None:
    """The remedy for the image furthest below `min_psnr`, which the summary names. For when no layer failed."""
    if min_psnr is None or not (failed := [result for result in images if result.lowest_psnr < min_psnr]):
        return None
    image = min(failed, key=lambda result: result.lowest_psnr)
    uncached, floor = (image.uncached or image).lowest_psnr, image.noise_floor
    used = [name for name, value in skipping or () if value is not None]
    skipped = " or ".join("sparsity" if name == "sparsity" else "caching" for name in used) or "caching"
    if uncached >= min_psnr:
        options = " or ".join(f"--{name.replace('_', '-')}" for name in used or ["cache_threshold"])
        return f"Without {skipped} that image has {show_psnr(uncached)}. Lower {options}."
    if floor and uncached >= floor.lowest_psnr - _ROUNDING_DB:
        subject = f"Without {skipped} that image has {show_psnr(uncached)}, which" if image.uncached else "That"
        return (
            f"{subject} is near the noise floor of {show_psnr(floor.lowest_psnr)}, so rounding explains it. "
            "Lower --min-psnr, or export with a wider --dtype."
        )
    if quantized:
        option = (
            f"--quantize {shlex.quote(cost.suggestions[0].rule)}"
            if cost and cost.suggestions
            else "--quantize LAYERS=none"
        )
        return f"That is likely what quantising cost. Export with {option} added, or lower --min-psnr."
    if rounded := [layer for layer in attention if layer.precision in EIGHT_BITS]:
        worst = max(rounded, key=lambda layer: layer.error)
        return (
            f"That is likely what {worst.precision} attention cost, most of all in {worst.path}. "
            "Export with a higher --precision for such blocks, or lower --min-psnr."
        )
    return "The drift shows where the runs part. Save that step with trt_attn.capture, and check it with --inputs."
