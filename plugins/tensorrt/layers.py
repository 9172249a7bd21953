"""What each Python plugin layer offers and runs, and how a graph's nodes are made ready for them. Needs no TensorRT."""

import logging
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any, Protocol

import onnx_ir as ir

from trt_attn.errors import InputError, RequirementError
from trt_attn.ops.attributes import node_attributes, plugin_namespace
from trt_attn.ops.contract import DOMAIN, VERSION, Op, Spec
from trt_attn.ops.nodes import fused_nodes, read_node
from trt_attn.plugins.cuda import attention, compiler, selfcheck
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import DEFAULT_SHARED, Shapes, Target, Variant

log = logging.getLogger(__name__)

# An embedded plugin has one kernel, so for precision=fp8 a QUANTIZER layer goes before attention. Attention then
# takes that layer's output as a last input, under a namespace that ends in QUANTIZED. No bundle stores either.
QUANTIZER, QUANTIZED = "QuantizeKV", "_fp8"

Specs = tuple[Spec, ...]


class Layer(Protocol):
    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        """Check the inputs by what is `known` of their sizes, and give the outputs in their `symbolic` ones."""

    def shapes(self, shapes: Shapes) -> Shapes:
        """The input shapes that the variant's launch takes."""

    def tactics(self, inputs: Specs, gpu: Gpu) -> list[int]: ...

    def variant(self, inputs: Specs, gpu: Gpu, tactic: int) -> Variant: ...


@dataclass(frozen=True)
class Fused:
    """Tactic n is the plan's n-th variant."""

    op: Op
    aot: int
    quantized: bool

    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        count = len(known) - self.quantized
        return self.op.checked(known[:count]).outputs(symbolic[:count])

    def shapes(self, shapes: Shapes) -> Shapes:
        return shapes[: len(shapes) - self.quantized]

    def tactics(self, inputs: Specs, gpu: Gpu) -> list[int]:
        inputs, variants = self._plan(inputs, gpu)
        usable = islice(selfcheck.passing(self.op, inputs, variants, gpu), 1 if self.op.deterministic else None)
        return [variants.index(variant) + 1 for variant in usable]

    @lru_cache(maxsize=1024)  # noqa: B019 (a layer is a small value)
    def variant(self, inputs: Specs, gpu: Gpu, tactic: int) -> Variant:
        inputs, variants = self._plan(inputs, gpu)
        if not 0 <= tactic <= len(variants):
            raise RequirementError(f"The engine asks for tactic {tactic} of {len(variants)}. Build it again.")
        chosen = variants[max(tactic, 1) - 1]  # 0 is TensorRT's "no choice made".
        return next(selfcheck.passing(self.op, inputs, list(dict.fromkeys([chosen, *variants])), gpu))

    def _plan(self, inputs: Specs, gpu: Gpu) -> tuple[Specs, list[Variant]]:
        inputs = inputs[: len(inputs) - self.quantized]
        variants = plan(self.op, inputs, target_for(gpu, bool(self.aot), self.quantized))
        if self.quantized and not variants[0].prepass:
            raise InputError(f"{self.op.name} has a quantised input that it cannot use on {gpu.name}. Build it again.")
        return inputs, variants


@dataclass(frozen=True)
class Quantizer:
    """The layer that quantises K and V. The self-check of the attention that reads its output covers it."""

    aot: int

    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        kv_heads, head_dim = (size or 1 for size in known[0].shape[2:])  # Unknown while only dtypes are asked for.
        return [Spec("int32", attention.records_shape(kv_heads, head_dim, [spec.shape for spec in symbolic]))]

    def shapes(self, shapes: Shapes) -> Shapes:
        return shapes

    def tactics(self, inputs: Specs, gpu: Gpu) -> list[int]:
        return [1]

    def variant(self, inputs: Specs, gpu: Gpu, tactic: int) -> Variant:
        dtype, (_, _, kv_heads, head_dim) = inputs[0]
        return attention.quantizer(dtype, kv_heads, head_dim, Target.of(gpu.arch)).variant


def target_for(gpu: Gpu, aot: bool, quantized: bool = True) -> Target:
    """TensorRT is not known to opt an embedded kernel in to over 48 KB of shared memory."""
    return Target.of(gpu.arch, embedded=aot, two_kernels=quantized)


def check_driver_loads_ptx(gpu: Gpu) -> None:
    if (nvrtc := compiler.nvrtc_version()) > (driver := gpu.driver_version):
        older = ", or: pip install 'nvidia-cuda-nvrtc=={}.{}.*'".format(*driver) if driver[0] == nvrtc[0] else "."
        raise RequirementError(
            "NVRTC {}.{} writes PTX that this CUDA {}.{} driver cannot load. ".format(*nvrtc, *driver)
            + f"Update the driver{older}"
        )


def prepare_nodes(graph: ir.Graph, gpu: Gpu, aot: bool) -> None:
    """Give each fused node every attribute, and add quantising layers.

    Whatever would fail inside the builder fails here instead, since TensorRT buries a plugin's errors.
    """
    for node in fused_nodes(graph):
        if aot:
            check_driver_loads_ptx(gpu)
        op, specs = read_node(node)
        best = next(selfcheck.passing(op, specs, plan(op, specs, target_for(gpu, aot)), gpu))
        attributes: dict[str, Any] = node_attributes(op, len(specs)) | {"aot": int(aot)}
        node.resize_inputs(len(specs) + bool(best.prepass))  # The parser cannot pass an empty input name to a plugin.
        if best.prepass:
            quantizer_attributes: dict[str, Any] = {
                "plugin_namespace": plugin_namespace(2, 1),
                "plugin_version": str(VERSION),
                "aot": int(aot),
            }
            records = ir.val(f"{node.name}/records", ir.DataType.INT32)
            sources = node.inputs[best.prepass.inputs]
            name = f"{node.name}/{QUANTIZER}"
            graph.insert_before(
                node, ir.node(QUANTIZER, sources, quantizer_attributes, domain=DOMAIN, outputs=[records], name=name)
            )
            node.replace_input_with(len(specs), records)
            attributes["plugin_namespace"] += QUANTIZED
        node.attributes.update(
            {attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)}
        )
        unlimited = Target.of(gpu.arch)
        if aot and unlimited.number == 90 and plan(op, specs, unlimited)[0].shared_bytes > DEFAULT_SHARED:
            _warn_of_small_tiles()


@cache
def _warn_of_small_tiles() -> None:
    log.warning(
        "With --launcher aot, kernels get 48 KB of shared memory, too little for our largest Hopper tiles. "
        "--launcher library has no such limit."
    )
