"""Counts the SASS instructions in the attention main loop, beside a Triton kernel of the same tile. Needs no GPU.

Usage: pip install triton==3.6.0 nvidia-cuda-nvdisasm, then python benchmarks/sass_counts.py [ARCH]...

A count is of warp instructions for each million floating-point operations, at head size 128 in bf16. The main loops
are the shortest ones that hold a matrix product or, in a producer warpgroup, a copy. The Triton kernel assumes whole
tiles, so it has no masking either, and its lowest count over 4 and 8 warps and 2 and 3 stages is shown.
Triton rescales its output at every tile. We branch around that unless a row's maximum has grown 256-fold, so our loop
is counted both ways. What only a ragged or masked tile runs is left out.

A second table has a key mask beside none on sm_80 and sm_90a, and there the persistent kernels beside those that copy
with cp.async.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from importlib.metadata import files

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant

HEADS, DIM = 24, 128
NVDISASM = next(path.locate() for path in files("nvidia-cuda-nvdisasm") or [] if path.name == "nvdisasm")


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


def loops(cubin: bytes) -> list[list[str]]:
    """The instructions and labels from each backward branch's target to the branch, shortest loop first."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run([NVDISASM, "-c", file.name], capture_output=True, text=True, check=True).stdout
    instructions: list[str] = []
    labels, found = {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?);", listing, re.M):
        instructions.append(instruction or label)
        if label:
            labels[label] = len(instructions)
        if (branch := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and branch[1] in labels:
            found.append(instructions[labels[branch[1]] :])
    # ptxas moves each mbarrier's retry past the end of the kernel, and the jump back from there is no loop.
    return sorted((loop for loop in found if not any(each.startswith("EXIT") for each in loop)), key=len)


def length(loop: list[str], rescaling: bool) -> int:
    """Leave out what a branch skips, unless it holds the softmax, a product, a copy, a wait or a counted rescale."""
    skipped: set[int] = set()
    for start, instruction in enumerate(loop):
        if (branch := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and branch[1] in loop[start:]:
            between = " ".join(loop[start + 1 : (end := loop.index(branch[1]))])
            usual = between.count("EX2") > 8 or re.search("MMA|UTMALDG|LDGSTS|SYNCS", between)
            if not (usual or (rescaling and "FMUL" in between)):
                skipped.update(range(start + 1, end))
    return sum(index not in skipped and not each.startswith(".L") for index, each in enumerate(loop))


def count(cubin: bytes, warps: int, producers: int = 0, rescaling: bool = True) -> int:
    """`warps` multiply, and `producers` only copy."""

    def shortest(pattern: str) -> int:
        return next(length(loop, rescaling) for loop in loops(cubin) if re.search(pattern, " ".join(loop)))

    return warps * shortest("MMA") + (producers and producers * shortest("LDGSTS|UTMALDG"))


def tile_of(variant: Variant) -> tuple[int, int]:
    rows, keys = map(int, re.findall(r"_(\d+)x(\d+)", variant.name)[0])
    return rows, keys


def rate(instructions: int, rows: int, keys: int) -> str:
    return f"{instructions / (4e-6 * rows * keys * DIM):.0f}"


def our_rate(variant: Variant, rescaling: bool = False) -> str:
    producers = 1 if variant.persistent else 4 if "wgmma" in variant.file else 0
    warps = variant.threads // 32 - (4 if producers else 0)
    return rate(count(compile_variant(variant).cubin, warps, producers, rescaling), *tile_of(variant))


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
        rates = " | ".join([our_rate(variant), rate(theirs, rows, keys), our_rate(variant, rescaling=True)])
        print(f"| {target.arch} | `{variant.file}` | {rows} x {keys} | {rates} |", flush=True)

    print("\n| GPU | Variant | Ours |\n|---|---|---|")
    for target in (each for each in targets if each.number in (80, 90)):
        for precision in ("bf16", "fp8") if target.number == 90 else ("bf16",):
            for masks in ([], [Spec("bool", (1, 1, 1, 1))]):
                variants = plan(FlashAttention(precision=precision), qkv + masks, target)
                for variant in variants[: 2 if target.number == 90 else 1]:
                    print(f"| {target.arch} | `{variant.name}` | {our_rate(variant)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
