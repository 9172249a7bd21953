"""Counts the SASS instructions in the attention main loop, beside a Triton kernel of the same tile. Needs no GPU.

Usage, from the repository's root: pip install triton==3.6.0, then python -m benchmarks.sass_counts [ARCH]...

tests/plugins/cuda/main_loop.py says what is counted. The Triton kernel assumes whole tiles, so it has no masking, and
its lowest count over 4 and 8 warps and 2 and 3 stages is shown. Triton rescales its output at every tile. We branch
around that unless a row's maximum has grown 256-fold, so our loop is counted both ways.

A second table has a key mask beside none on sm_80 and sm_90a, and there the persistent kernels beside those that copy
with cp.async.
"""

import itertools
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.plugins.cuda.main_loop import DIM, count, our_rate, rate, tile_of
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.contract import Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.sparse_attention import SPARSITY
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

HEADS = 24


@triton.jit
def attention(q, k, v, keys, out, M: tl.constexpr, N: tl.constexpr, H: tl.constexpr, D: tl.constexpr):  # noqa: ANN001, ANN201
    channels = tl.program_id(1) * D + tl.arange(0, D)[None, :]
    rows = (tl.program_id(0) * M + tl.arange(0, M))[:, None] * (H * D) + channels
    at = tl.arange(0, N)[:, None] * (H * D) + channels
    queries, scale = tl.load(q + rows), 1.4426950408889634 / D**0.5
    row_max, row_sum = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    result = tl.zeros((M, D), tl.float32)
    for _ in range(0, keys, N):
        scores = tl.dot(queries, tl.trans(tl.load(k + at)))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, correction = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(weights, 1)
        result = tl.dot(weights.to(tl.bfloat16), tl.load(v + at), result * correction[:, None])
        k, v = k + N * H * D, v + N * H * D
    tl.store(out + rows, (result / row_sum[:, None]).to(tl.bfloat16))


def triton_count(target: Target, rows: int, keys: int, warps: int, stages: int) -> int:
    types = ["*bf16"] * 3 + ["i32", "*bf16"] + ["constexpr"] * 4
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    constants = {"M": rows, "N": keys, "H": HEADS, "D": DIM}
    source = triton.compiler.ASTSource(
        attention, dict(zip(attention.arg_names, types, strict=True)), constants, aligned
    )
    binary = triton.compile(source, GPUTarget("cuda", target.number, 32), {"num_warps": warps, "num_stages": stages})
    return count(binary.asm["cubin"], warps)


def main(archs: list[str]) -> None:
    targets, qkv = list(map(Target.of, archs)), [Spec("bf16", (1, 1, HEADS, DIM))] * 3
    print("| GPU | Kernel | Tile | Ours | Triton | Ours, when it rescales |\n|---|---|---|---|---|---|")
    for target in targets:
        variant = plan(FlashAttention(), qkv, target)[0]
        rows, keys = tile_of(variant)
        theirs = min(triton_count(target, rows, keys, *each) for each in itertools.product((4, 8), (2, 3)))
        rates = f"{our_rate(variant)} | {rate(theirs, rows, keys)} | {our_rate(variant, rescaling=True)}"
        print(f"| {target.arch} | `{variant.file}` | {rows} x {keys} | {rates} |", flush=True)

    print("\n| GPU | Variant | Ours |\n|---|---|---|")
    for target in (each for each in targets if each.number in (80, 90)):
        for precision in ("bf16", "fp8", "int8") if target.number == 90 else ("bf16", "int8"):
            for masks in ([], [Spec("bool", (1, 1, 1, 1))]):
                variants = plan(FlashAttention(precision=precision), qkv + masks, target)
                for variant in variants[: 2 if target.number == 90 else 1]:
                    print(f"| {target.arch} | `{variant.name}` | {our_rate(variant)} |", flush=True)
            sparse = plan(SparseAttention(precision=precision), [*qkv, SPARSITY], target)[0]
            print(f"| {target.arch} | `{sparse.name}` | {our_rate(sparse)} |", flush=True)
        for op, specs in NormRopeAttention.flux_nodes():
            for variant in plan(op, specs, target):
                print(f"| {target.arch} | `{variant.name}` | {our_rate(variant)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
