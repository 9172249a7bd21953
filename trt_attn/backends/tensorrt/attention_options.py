"""Which of a graph's fused ops become plugins in an engine, and what launches their kernels."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from trt_attn.backends.tensorrt.pairs import join_pairs
from trt_attn.errors import RequirementError
from trt_attn.formats.engines import BuildConfig
from trt_attn.ops import OPS, FlashAttention, SparseAttention
from trt_attn.ops.contract import Node
from trt_attn.ops.lowering import check_promise, lower
from trt_attn.ops.nodes import distinct_nodes, fused_nodes, read_node
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.tensorrt import layers, library

LAUNCHERS = ("library", "aot", "cupy")
ATTENTIONS = ("plugin", "native", "stock")


@dataclass(frozen=True)
class AttentionBuildOptions:
    attention: str
    launcher: str | None  # None for stock

    @classmethod
    def of(cls, config: BuildConfig) -> Self:
        return cls(config.attention, config.launcher)

    @property
    def joins_pairs(self) -> bool:
        return (self.attention, self.launcher) == ("plugin", "library")

    def prepare(self, model: ir.Model, gpu: Gpu | None) -> int:
        """Lower what will not be a plugin, and make the rest ready for the parser. Returns how many were lowered."""
        lowered = lower(model, "tensorrt", lowered_nodes(model.graph, self.attention))
        if self.launcher:
            assert gpu is not None
            if self.joins_pairs:
                join_pairs(model.graph, gpu)
            if self.launcher == "library":
                library.prepare_nodes(model.graph, gpu)
            else:
                layers.prepare_nodes(model.graph, gpu, aot=self.launcher == "aot")
        return lowered


def why_unsuited(graph: ir.Graph, attention: str) -> str | None:
    """Why `attention` does not suit the graph, or None if it does.

    TensorRT's own kernels may break an op's promise, or may have to hold a whole score matrix.
    """
    for node in lowered_nodes(graph, attention):
        op, specs = read_node(node)
        try:
            check_promise(op, specs[0].dtype, "tensorrt", str(node.name))
        except RequirementError as error:
            return str(error).partition(". ")[0]
        if reason := op.why_unfused(specs, "tensorrt"):
            return f"TensorRT has no fused kernel for {node.name}: {reason}"
    return None


def lowered_nodes(graph: ir.Graph, attention: str) -> list[ir.Node]:
    """The nodes left to TensorRT's own kernels: none for `plugin`, attention for `native`, and all for `stock`."""
    attentions = FlashAttention.__name__, SparseAttention.__name__  # Lowering refuses the second.
    lowered = {"plugin": (), "native": attentions, "stock": tuple(OPS)}[attention]
    return [node for node in fused_nodes(graph) if node.op_type in lowered]


def plugin_nodes(graph: ir.Graph, attention: str) -> list[Node]:
    """The distinct ops that become plugins, each with its input specs."""
    lowered = {node.op_type for node in lowered_nodes(graph, attention)}
    return [(op, inputs) for op, inputs in distinct_nodes(graph) if op.name not in lowered]
