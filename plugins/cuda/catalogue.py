"""The ops at FLUX's shape, which `kernels`, `doctor` and `bench` report on."""

from trt_attn.ops import TORCH_OPS, FlashAttention
from trt_attn.ops.backward import BackwardOp
from trt_attn.ops.contract import EIGHT_BITS, Node
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import attention
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant


def flux_nodes(target: Target) -> list[Node]:
    """The usual forms of every op, without the forms that have no kernels of their own on `target`."""
    nodes = [node for kind in TORCH_OPS for node in kind.flux_nodes()] + NormRopeAttention.flux_nodes()
    return [node for node in nodes if _has_own_kernels(node, target)]


def _has_own_kernels(node: Node, target: Target) -> bool:
    op, specs = node
    if isinstance(op, FlashAttention) and op.precision in EIGHT_BITS:
        return not attention.why_not_8_bits(op, specs, target)
    return bool(plan(op, specs, target))


def every_variant(node: Node, arch: str) -> list[Variant]:
    """The node's variants for every launcher on `arch`. No engine embeds a backward op."""
    launchers = (False,) if isinstance(node[0], BackwardOp) else (False, True)
    return list(dict.fromkeys(variant for aot in launchers for variant in plan(*node, Target.of(arch, aot))))
