"""Counts the global memory that QK-norm + RoPE and attention move on Hopper, apart and as one. Needs no GPU.

Usage, from the repository's root: python -m benchmarks.pair_bytes

The kernels run in the tests' PTX interpreter, with FLUX's 24 heads of 128, on 128 tokens of text and 128 of image. Each
32-byte sector that a kernel reads, and each that it writes, counts once for that kernel. So this is what would pass
through DRAM if L2 served every second read within a kernel and kept nothing for the next, and it is the same for each
token at any length.
"""

from tests.cases import rope
from tests.plugins.cuda.interpreted import first_of, interpret
from tests.ptx import Profile
from trt_attn.ops import FlashAttention
from trt_attn.ops.norm_rope_attention import NormRopeAttention

TEXT = IMAGE = 128


def main() -> None:
    case, norm_rope = rope(batch=1, heads=24, text=TEXT, tokens=IMAGE), Profile()
    inputs = case.inputs()
    qkv = interpret(case.op, inputs, arch="sm_90a", profile=norm_rope)
    print("| Precision | Apart, KB a token | As one | Ratio |\n|---|---|---|---|")
    for precision, file in (("bf16", "attention_wgmma.cu"), ("fp8", "attention_wgmma_8bit.cu")):
        op, attention, pair = FlashAttention(precision=precision), Profile(), Profile()
        interpret(op, qkv, first_of(file, op, qkv), profile=attention)
        interpret(NormRopeAttention.of(case.op, op), inputs, arch="sm_90a", profile=pair)
        apart, joined = norm_rope.distinct_bytes + attention.distinct_bytes, pair.distinct_bytes
        sizes = " | ".join(f"{each / (TEXT + IMAGE) / 1024:.1f}" for each in (apart, joined))
        print(f"| {precision} | {sizes} | {joined / apart:.2f} |", flush=True)


if __name__ == "__main__":
    main()
