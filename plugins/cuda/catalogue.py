"""The ops at FLUX's shape, which `kernels`, `doctor` and `bench` report on."""

from trt_attn.ops.contract import AttentionMerge, FlashAttention, FusedQKNormRope, Op, Spec
from trt_attn.plugins.cuda import attention
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant

HEADS, HEAD_DIM = 24, 128
ROPE = FusedQKNormRope(num_heads=HEADS, num_kv_heads=HEADS, head_dim=HEAD_DIM)

Node = tuple[Op, tuple[Spec, ...]]


def flux_nodes(target: Target) -> list[Node]:
    """In bf16: both forms of QK-norm + RoPE, attention at each precision with kernels of its own there, and a merge."""
    stream = Spec("bf16", (None, None, ROPE.width)), *[Spec("bf16", (HEAD_DIM,))] * 2
    tables, qkv = (Spec("fp32", (None, HEAD_DIM // 2)),) * 2, (Spec("bf16", (None, None, HEADS, HEAD_DIM)),) * 3
    has_fp8 = not attention.why_not_fp8(FlashAttention(precision="fp8"), qkv, target)
    attentions = [(FlashAttention(precision=each), qkv) for each in ("bf16", "fp32", "fp8")[: 2 + has_fp8]]
    partial = Spec("fp32", qkv[0].shape), Spec("fp32", (None, HEADS, None))
    merge = AttentionMerge(out_dtype="bf16"), partial * 2
    return [(ROPE, stream + tables + stream), (ROPE, stream + tables), *attentions, merge]


def every_variant(node: Node, arch: str) -> list[Variant]:
    """Those that any launcher may use."""
    return list(dict.fromkeys(each for aot in (False, True) for each in plan(*node, Target.of(arch, aot))))
