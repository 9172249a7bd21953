"""Traces one stage into a graph without weights."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from trt_attn.exporter.families.base import Stage
from trt_attn.exporter.passes.clear_dimensions import clear_dimensions
from trt_attn.exporter.passes.join_weights import join_weights
from trt_attn.exporter.passes.lift_weights import Weights, lift_weights
from trt_attn.exporter.passes.name_nodes import name_nodes
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec
from trt_attn.ops.nodes import OPSET

# Distinct, and above 1, so that tracing neither ties two dimensions together nor fixes one.
_EXAMPLE_SIZES = {"batch": 2, "image_tokens": 105, "text_tokens": 11, "tokens": 116}
_EXAMPLE_SIZES |= {"latent_frames": 3, "latent_height": 10, "latent_width": 14}  # 105 patches
_OTHER_SIZES = (13, 17, 19, 23, 29, 31, 37, 41)  # for a family's own dimensions
_WRAPPER = "block"  # A stage's module keeps a diffusers block under this name, which the paths leave out.


@dataclass(frozen=True)
class Template:
    """Its graph takes the stage's inputs and then its weights. A fused node is named `<module path>/<op type>`."""

    graph: ir.Graph
    weights: Weights


def trace(stage: Stage) -> Template:
    specs, module = stage.inputs.values(), stage.module.eval()
    names = [size for spec in (*specs, *stage.outputs.values()) for size in spec.shape if isinstance(size, str)]
    others = [name for name in dict.fromkeys(names) if name not in _EXAMPLE_SIZES]
    sizes = _EXAMPLE_SIZES | dict(zip(others, cycle(_OTHER_SIZES)))
    examples = [_example(spec, sizes) for spec in specs]
    dynamic = [{axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)} for spec in specs]
    # Constants cannot mix with meta tensors. Weights that are allocated but never touched take no memory either.
    parameters = dict(module.named_parameters())
    module.load_state_dict({name: torch.empty_like(x, device="cpu") for name, x in parameters.items()}, assign=True)
    with quiet():
        program = torch.onnx.export(
            module, (examples,), dynamic_shapes=(dynamic,), opset_version=OPSET, optimize=False, verbose=False
        )
    module.load_state_dict(parameters, assign=True)
    assert program is not None
    model = program.model
    graph = model.graph

    weights = lift_weights(graph, {name: _unwrapped(name) for name in parameters})
    with quiet():
        onnxscript.optimizer.optimize_ir(model)
    passes.ShapeInferencePass()(model)
    join_weights(graph, weights)
    name_nodes(graph, {name: _unwrapped(name) for name, _ in module.named_modules(remove_duplicate=False)})
    clear_dimensions(graph, keep=sizes)
    passes.ClearMetadataAndDocStringPass()(model)  # It holds stack traces, with the paths of the exporting machine.
    return Template(graph, weights)


def _example(spec: Spec, sizes: Mapping[str, int]) -> torch.Tensor:
    shape = [sizes.get(size, size) for size in spec.shape]
    return torch.empty(shape, dtype=dtypes.TORCH[spec.dtype])


def _unwrapped(path: str) -> str:
    first, _, rest = path.partition(".")
    return rest if first == _WRAPPER else path


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter's notes concern its own internals, such as a missing torchvision."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
