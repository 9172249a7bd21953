"""What an engine should give: the same graph on ONNX Runtime, a stage at a time, with a limit for each value.

Two correct implementations round differently, and how far that carries depends on the model. So the graph runs twice,
the second time with the input of every product moved by one unit in its last place. The limit follows the difference.
"""

import logging
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from torch import Tensor

from trt_attn import progress
from trt_attn.backends.base import Backend, Unavailable
from trt_attn.backends.gpu_plan import tokens_in
from trt_attn.backends.ort import OrtCpu, OrtCuda
from trt_attn.backends.runner import Feed
from trt_attn.formats.bundle import Bundle
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.accuracy import Verdict, relative_error, row_errors
from trt_attn.ops.contract import EIGHT_BITS
from trt_attn.ops.nodes import cut

log = logging.getLogger(__name__)

# The largest reference that is worth waiting for on each backend, as estimated by `operations`.
MOST_OPERATIONS = {"ort-cuda": 1e16, "ort-cpu": 2e14}
_TIMES_NOISE, _LEAST_LIMIT = 2, 2e-3
_TOKEN_FACTOR = 10  # times the limit for all tokens together
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_ATTENTIONS = {FlashAttention.__name__, SparseAttention.__name__}
_8BIT_STEP = 2**-4  # An engine may compute 8-bit attention in 16 bits, or round it in another way.
_DISTURBED = "trt_attn/disturbed"  # the name of a bool input


@dataclass(frozen=True)
class Expected:
    """One floating-point value of the graph. Elements that are not finite in `value` are not judged."""

    value: Tensor
    limit: float
    token_limit: float

    @classmethod
    def between(cls, value: Tensor, disturbed: Tensor) -> "Expected":
        error, token_error = _errors(disturbed, value)
        limit = _TIMES_NOISE * error + max(2 * torch.finfo(value.dtype).eps, _LEAST_LIMIT)
        return cls(value, limit, max(_TOKEN_FACTOR * limit, _TIMES_NOISE * token_error))

    @property
    def can_fail(self) -> bool:
        """False if nothing is judged, or if the limit is so loose that zeros, whose error is 1, would nearly pass."""
        return self.limit < 0.9 and bool(self.value.isfinite().any())

    def verdict(self, actual: Tensor) -> Verdict:
        error, token_error = _errors(actual, self.value)
        whole = Verdict("error", error, self.limit)
        token = Verdict("worst token's error", token_error, self.token_limit)
        return token if whole and not token else whole


Values = dict[str, Expected]


def has_blocks(bundle: Bundle) -> bool:
    return any(stage.kind == "block" for stage in bundle.manifest.stages)


def backends_for(bundle: Bundle, device: torch.device) -> Iterator[Backend]:
    """Yield the backends that can compute the reference, fastest first."""
    try:
        yield OrtCuda(bundle, device)
    except Unavailable as reason:
        log.debug("The reference runs on the CPU: %s.", reason)
    on_cpu = OrtCpu(bundle, None)
    # A graph without blocks runs whole, and a process that exhausts the host's memory is killed without a message.
    if not has_blocks(bundle) and (shortage := on_cpu.too_large()):
        log.info("The engine's reference cannot run on the CPU: %s.", shortage)
    else:
        yield on_cpu


def operations(bundle: Bundle, graph: ir.Graph, dimensions: Mapping[str, int], feed: Feed) -> float:
    """Estimate one call's operations: two per weight and token, plus attention's, which dominate in a video."""
    weights = sum(value.const_value.size for value in graph.initializers.values() if value.const_value is not None)
    values = ir.convenience.create_value_mapping(graph)
    blocks = [stage for stage in bundle.manifest.stages if stage.kind == "block"]
    if bundle.manifest.has_fixed_inputs:
        batch, tokens = dimensions["batch"], tokens_in(dimensions)
    elif streams := [_stream_sizes([values[name] for name in block.outputs.values()], dimensions) for block in blocks]:
        batch, tokens = max(streams, key=lambda sizes: sizes[1])
    if not (blocks and tokens):
        return 2.0 * weights * max(map(_tokens_of, feed.values()), default=1)
    shapes = [values[next(iter(block.outputs.values()))].shape for block in blocks]
    channels = sum(shape[-1] for shape in shapes if shape and isinstance(shape[-1], int))
    return 2.0 * weights * tokens + 4.0 * channels * tokens**2 / batch


def _stream_sizes(outputs: Sequence[ir.Value], dimensions: Mapping[str, int]) -> tuple[int, int]:
    """A block's batch, and the tokens of all its samples. Those are 0 if it gives no `[batch, tokens, channels]`."""
    shapes = [value.shape[:2] for value in outputs if value.shape and len(value.shape) == 3]
    sized = [[size if isinstance(size, int) else size.evaluate(dimensions) for size in shape] for shape in shapes]
    known = [(batch, length) for batch, length in sized if isinstance(batch, int) and isinstance(length, int)]
    return max((batch for batch, _ in known), default=1), sum(batch * length for batch, length in known)


def _tokens_of(x: Tensor) -> int:
    """Guess a module input's token count. A sequence's shorter axis is its channels; otherwise all elements count."""
    return x.numel() // max(1, min(x.shape[1:])) if x.ndim == 3 and x.is_floating_point() else x.numel()


def stages_of(bundle: Bundle, model: ir.Model) -> Iterator[tuple[str, ir.Model]]:
    """Each stage's path and graph, in running order. A graph without blocks is one stage."""
    if not has_blocks(bundle):
        yield "the module", model.clone()
        return
    for stage in bundle.manifest.stages:
        yield stage.path, cut(model, list(stage.inputs.values()), list(stage.outputs.values()))


def compute(backend: Backend, model: ir.Model, feeds: Sequence[Feed], wanted: Collection[str]) -> list[Values]:
    """For each feed, the floating-point values named in `wanted`. Only one stage's weights are in memory at a time."""
    stages = list(stages_of(backend.bundle, model))
    last_read = {value.name: index for index, (_, stage) in enumerate(stages) for value in stage.graph.inputs}
    runs = [{**feed, _DISTURBED: torch.tensor([flag])} for feed in feeds for flag in (False, True)]
    results: list[Values] = [{} for _ in feeds]
    with progress.task(f"Computing the engine's reference on {backend.name}", len(stages)) as advance:
        for index, (path, stage) in enumerate(stages):
            _add_disturbance(stage.graph, random.Random(path))
            outputs = backend.run(stage, runs)
            for result, plain, disturbed in zip(results, outputs[::2], outputs[1::2], strict=True):
                judged = [name for name, x in plain.items() if name in wanted and x.is_floating_point()]
                result |= {name: Expected.between(plain[name], disturbed[name]) for name in judged}
            runs = [_still_read({**run, **new}, last_read, index) for run, new in zip(runs, outputs, strict=True)]
            advance(1)
    return results


def _still_read(values: Feed, last_read: Mapping[str | None, int], index: int) -> dict[str, Tensor]:
    return {name: x for name, x in values.items() if name == _DISTURBED or last_read.get(name, 0) > index}


def _add_disturbance(graph: ir.Graph, signs: random.Random) -> None:
    """Multiply one input of each product by 1, or by just above or below 1 if the new input `_DISTURBED` is true."""
    flag = ir.val(_DISTURBED, ir.DataType.BOOL, [1])
    graph.inputs.append(flag)
    for index, node in enumerate(list(graph)):
        is_8bit = node.op_type in _ATTENTIONS and node.attributes.get_string("precision") in EIGHT_BITS
        position = 2 if is_8bit else 0  # Attention's output is linear in V.
        source = node.inputs[position] if is_8bit or node.op_type in _PRODUCTS else None
        if source is None or source.dtype is None or not source.dtype.is_floating_point():
            continue
        dtype, name = to_torch_dtype(source.dtype), f"{_DISTURBED}_{index}"
        step = signs.choice((-1, 1)) * (_8BIT_STEP if is_8bit else torch.finfo(dtype).eps)
        choices = [
            ir.val(f"{name}/{label}", const_value=TorchTensor(torch.tensor([factor], dtype=dtype)))
            for label, factor in (("on", 1 + step), ("off", 1))
        ]
        for choice in choices:
            graph.register_initializer(choice)
        factor, moved = ir.val(f"{name}/factor", source.dtype, [1]), ir.val(name, source.dtype, source.shape)
        choose = ir.node("Where", [flag, *choices], outputs=[factor], name=f"{name}/Where")
        graph.insert_before(node, [choose, ir.node("Mul", [source, factor], outputs=[moved], name=f"{name}/Mul")])
        node.replace_input_with(position, moved)


def _errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The relative error of the whole, and of the worst row."""
    finite = expected.isfinite()
    actual, expected = (torch.atleast_1d(x.where(finite, 0)) for x in (actual, expected))
    rows = row_errors(actual, expected) if expected.ndim == 3 else torch.zeros(1)  # [batch, tokens, channels]
    return relative_error(actual, expected), rows.max().item()
