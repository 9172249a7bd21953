"""The CPU kernels beside PyTorch and ONNX Runtime's own ops, in fp32, where those are fastest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from trt_attn import progress
from trt_attn.backends.timing import describe_cpu, median_seconds, wall_clock
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import FLUX_HEAD_DIM as HEAD_DIM
from trt_attn.ops.contract import FLUX_HEADS as HEADS
from trt_attn.ops.contract import Op
from trt_attn.ops.dtypes import spec_of
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import new_model, single_node_model
from trt_attn.ops.qk_norm_rope import FLUX_ROPE as ROPE
from trt_attn.plugins.ort import session
from trt_attn.tools.bench import training
from trt_attn.tools.bench.inputs import attention_inputs, rope_bytes, rope_inputs
from trt_attn.tools.bench.results import Ratio, Results, attention_flops
from trt_attn.tools.bench.training import backward_flops

TOKENS = (1536, 4608)
_OURS = "trt-attn"


def run(token_counts: Sequence[int]) -> Results:
    results = Results(f"{describe_cpu()}, fp32", "Median of interleaved rounds, after a warm-up.")
    for tokens in token_counts:
        inputs = rope_inputs(tokens, torch.float32, "cpu")
        for op, runs, rounds, work, wanted in (
            ("attention", _attention_runs(tokens), 7, attention_flops(tokens), 1),
            ("norm + RoPE", _rope_runs(inputs), 31, rope_bytes(inputs), 3),
            ("forward + backward", _training_runs(tokens), 3, attention_flops(tokens) + backward_flops(tokens), 1),
        ):
            with progress.task(f"Timing {op} at {tokens:,} tokens"):
                seconds = median_seconds(runs, wall_clock, rounds)
            results.add(op, tokens, seconds, work)
            peer = min(median for name, median in seconds.items() if name != _OURS)
            results.ratios.append(Ratio(f"{op}, against the fastest peer", tokens, peer / seconds[_OURS], wanted))
    return results


def _in_ort(model: ir.Model, inputs: Sequence[Tensor]) -> Callable[[], Any]:
    feed = {str(value.name): tensor for value, tensor in zip(model.graph.inputs, inputs, strict=True)}
    return partial(session.run, session.create_session(model, threads=torch.get_num_threads()), feed)


def _ours(op: Op, inputs: Sequence[Tensor]) -> ir.Model:
    return single_node_model(op, [spec_of(tensor) for tensor in inputs])


def _standard(inputs: Sequence[Tensor], write: Callable[..., Sequence[ir.Value]]) -> ir.Model:
    """A model of the nodes that `write(tape, *inputs)` records."""
    values = [ir.val(f"x{index}", ir.DataType.FLOAT, tensor.shape) for index, tensor in enumerate(inputs)]
    tape = ir.tape.Tape()
    graph = ir.Graph(values, write(tape, *values), nodes=tape.nodes, name="peer", opset_imports={"com.microsoft": 1})
    for output in graph.outputs:
        output.dtype = ir.DataType.FLOAT
    return new_model(graph)


def _attention_runs(tokens: int) -> dict[str, Callable[[], Any]]:
    """Each peer gets its inputs in the layout that it prefers, at no cost."""
    inputs = attention_inputs(tokens, torch.float32, "cpu")
    by_head, flat = [x.transpose(1, 2).contiguous() for x in inputs], [x.flatten(2) for x in inputs]
    standard = _standard(by_head, lambda tape, *qkv: [tape.op("Attention", qkv)])
    contrib = _standard(
        flat, lambda tape, *qkv: [tape.op("MultiHeadAttention", qkv, {"num_heads": HEADS}, domain="com.microsoft")]
    )
    return {
        _OURS: _in_ort(_ours(FlashAttention(), inputs), inputs),
        "PyTorch SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2]),
        "ORT Attention": _in_ort(standard, by_head),
        "ORT MultiHeadAttention": _in_ort(contrib, flat),
    }


def _training_runs(tokens: int) -> dict[str, Callable[[], Any]]:
    peer = training.pytorchs(tokens, torch.float32, "cpu", SDPBackend.FLASH_ATTENTION, deterministic=False)
    return {_OURS: training.ours(tokens, torch.float32, "cpu").both_passes, "PyTorch SDPA": peer.both_passes}


def _rope_runs(inputs: Sequence[Tensor]) -> dict[str, Callable[[], Any]]:
    lowered = _ours(ROPE, inputs)
    lower(lowered)
    return {
        _OURS: _in_ort(_ours(ROPE, inputs), inputs),
        "ORT elementwise ops": _in_ort(lowered, inputs),
        "ORT RotaryEmbedding": _in_ort(_standard(inputs, _with_rotary_embedding), inputs),
    }


def _with_rotary_embedding(tape: Any, *inputs: ir.Value) -> list[ir.Value]:
    """The fewest standard ops that do the job."""

    def reshape(x: ir.Value, *shape: int) -> ir.Value:
        return tape.op("Reshape", [x, tape.op("Constant", [], {"value_ints": list(shape)})])

    streams = []
    for packed, *weights in (inputs[5:], inputs[:3]):
        heads = reshape(packed, 0, 0, -1, HEAD_DIM)
        *qk, v = tape.op_multi_out("Split", [heads], {"axis": 2, "num_outputs": 3}, num_outputs=3)
        streams.append(
            [*(tape.op("RMSNormalization", x, {"epsilon": ROPE.eps}) for x in zip(qk, weights, strict=True)), v]
        )
    q, k, v = (tape.op("Concat", parts, {"axis": 1}) for parts in zip(*streams, strict=True))
    tables = [reshape(table, 1, -1, HEAD_DIM // 2) for table in inputs[3:5]]
    style = {"interleaved": 1, "num_heads": HEADS}
    return [*(tape.op("RotaryEmbedding", [reshape(x, 0, 0, -1), *tables], style) for x in (q, k)), v]
