"""The ops at FLUX's shape, which `kernels`, `doctor` and `bench` report on."""

from typing import Any

from trt_attn.ops import OPS
from trt_attn.ops.contract import Node
from trt_attn.plugins.cuda import attention
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant


def flux_nodes(target: Target) -> list[Node]:
    """The usual forms of every op, less those in fp8 if that has no kernels of its own there."""
    nodes: list[Any] = [node for kind in OPS.values() for node in kind.flux_nodes()]
    return [(op, specs) for op, specs in nodes if op.precision != "fp8" or not attention.why_not_fp8(op, specs, target)]


def every_variant(node: Node, arch: str) -> list[Variant]:
    """Those that any launcher may use."""
    return list(dict.fromkeys(each for aot in (False, True) for each in plan(*node, Target.of(arch, aot))))
