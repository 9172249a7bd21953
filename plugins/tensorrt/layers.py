"""What each Python plugin layer offers and runs, and how a graph's nodes are made ready for them. Needs no TensorRT."""

import logging
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any, Protocol

import onnx_ir as ir

from trt_attn.errors import InputError, RequirementError
from trt_attn.ops import FlashAttention
from trt_attn.ops.attributes import node_attributes, plugin_namespace
from trt_attn.ops.contract import DOMAIN, Op, Spec
from trt_attn.ops.nodes import fused_nodes, read_node
from trt_attn.plugins.cuda import compiler, device, selfcheck
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.prepasses import Preparation
from trt_attn.plugins.cuda.variant import DEFAULT_SHARED, Prepass, Shapes, Target, Variant

log = logging.getLogger(__name__)

# A Python plugin has one kernel, so each prepass of an op becomes a layer of its own, named after the op and PREPASS.
# A layer takes the op's inputs, and then the outputs of the prepasses before it. No bundle stores such layers.
PREPASS = "Prepass"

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
    temporaries: int  # the prepass layers before it

    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        count = len(known) - self.temporaries
        return self.op.checked(known[:count]).outputs(symbolic[:count])

    def shapes(self, shapes: Shapes) -> Shapes:
        return shapes[: len(shapes) - self.temporaries]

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
        inputs = inputs[: len(inputs) - self.temporaries]
        variants = plan(self.op, inputs, Target.of(gpu.arch, bool(self.aot), self.temporaries))
        if len(variants[0].prepasses) != self.temporaries:
            raise InputError(
                f"{self.op.name} has inputs from earlier layers that it cannot use on {gpu.name}. Build it again."
            )
        return inputs, variants


@dataclass(frozen=True)
class PrepassLayer:
    """The op's prepass that follows `temporaries` others. The self-check of the op's own layer covers it."""

    op: Op
    aot: int
    temporaries: int

    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        if None in known[1].shape[2:]:  # Only dtypes and ranks are asked for.
            return [Spec("int32", symbolic[1].shape[:3])]
        shapes = self.shapes([spec.shape for spec in symbolic])
        return [Spec("int32", self._prepass(known, device.current_gpu()).output_shape(shapes))]

    def shapes(self, shapes: Shapes) -> Shapes:
        return shapes[: len(shapes) - self.temporaries]

    def tactics(self, inputs: Specs, gpu: Gpu) -> list[int]:
        return [1]

    def variant(self, inputs: Specs, gpu: Gpu, tactic: int) -> Variant:
        return self._prepass(inputs, gpu).variant

    @lru_cache(maxsize=1024)  # noqa: B019 (a layer is a small value)
    def _prepass(self, inputs: Specs, gpu: Gpu) -> Prepass:
        variants = plan(self.op, inputs[: len(inputs) - self.temporaries], Target.of(gpu.arch, bool(self.aot)))
        if len(variants[0].prepasses) <= self.temporaries:
            raise InputError(f"{self.op.name} has a layer that it cannot use on {gpu.name}. Build it again.")
        return variants[0].prepasses[self.temporaries]


@dataclass(frozen=True)
class ReleasedQuantizer:
    """The QuantizeKV layer in the CuPy-launched fp8 engines of releases 0.1 and 0.2. It takes only K and V."""

    aot: int

    def outputs(self, known: Specs, symbolic: Specs) -> list[Spec]:
        return [Spec("int32", self._prepass(known, "sm_89").output_shape(self.shapes([x.shape for x in symbolic])))]

    def shapes(self, shapes: Shapes) -> Shapes:
        return [shapes[0], *shapes]

    def tactics(self, inputs: Specs, gpu: Gpu) -> list[int]:
        return [1]

    def variant(self, inputs: Specs, gpu: Gpu, tactic: int) -> Variant:
        return self._prepass(inputs, gpu.arch).variant

    def _prepass(self, inputs: Specs, arch: str) -> Prepass:
        dtype, (_, _, heads, head_dim) = inputs[0]
        sizes = heads or 1, heads or 1, head_dim or 1  # Unknown while only dtypes are asked for.
        target = Target.of(arch, max_prepasses=1)
        return Preparation(FlashAttention(precision="fp8"), dtype, None, *sizes, target).prepasses[0]


def namespace(inputs: int, outputs: int, temporaries: int) -> str:
    """The plugin namespace of a layer. That of one temporary is the name that released fp8 engines hold."""
    return plugin_namespace(inputs, outputs) + {0: "", 1: "_fp8"}.get(temporaries, f"_after{temporaries}")


def check_driver_loads_ptx(gpu: Gpu) -> None:
    if (nvrtc := compiler.nvrtc_version()) > (driver := gpu.driver_version):
        older = ", or: pip install 'nvidia-cuda-nvrtc=={}.{}.*'".format(*driver) if driver[0] == nvrtc[0] else "."
        raise RequirementError(
            "NVRTC {}.{} writes PTX that this CUDA {}.{} driver cannot load. ".format(*nvrtc, *driver)
            + f"Update the driver{older}"
        )


def prepare_nodes(graph: ir.Graph, gpu: Gpu, aot: bool) -> None:
    """Give each fused node every attribute, and add a layer for each prepass.

    Whatever would fail inside the builder fails here instead, since TensorRT buries a plugin's errors.
    """
    for node in fused_nodes(graph):
        if aot:
            check_driver_loads_ptx(gpu)
        op, specs = read_node(node)
        best = next(selfcheck.passing(op, specs, plan(op, specs, Target.of(gpu.arch, aot)), gpu))
        attributes: dict[str, Any] = node_attributes(op, len(specs)) | {"aot": int(aot)}
        inputs = list(node.inputs[: len(specs)])  # The parser cannot pass an empty input name to a plugin.
        for index, prepass in enumerate(best.prepasses):
            name = f"{node.name}/{prepass.variant.file.removesuffix('.cu')}"
            own = attributes | {"plugin_namespace": namespace(len(specs), 1, index)}
            output = ir.val(f"{name}/output", ir.DataType.INT32)
            graph.insert_before(
                node, ir.node(op.name + PREPASS, inputs, own, domain=DOMAIN, outputs=[output], name=name)
            )
            inputs.append(output)
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        attributes["plugin_namespace"] = namespace(len(specs), len(op.output_names), len(best.prepasses))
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
