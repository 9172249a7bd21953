"""The PyTorch model behind one graph of a pipeline's text encoder or VAE, and a call of it that the backend covers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from trt_attn.backends.base import Backend
from trt_attn.backends.example_inputs import resized
from trt_attn.backends.signature import measure_module
from trt_attn.comparison.layers import layers_of
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.device import moved, running_pytorch
from trt_attn.exporter.pipeline.source import behind
from trt_attn.exporter.pytorch_model import StreamedModel, cast_floats
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.manifest import StageRecord
from trt_attn.formats.nested import decoded
from trt_attn.formats.routes import Route
from trt_attn.formats.schema import dimension_sizes
from trt_attn.ops import dtypes


@dataclass(frozen=True)
class ComponentModel:
    build: Callable[[torch.dtype], nn.Module]  # without weights
    checkpoint: Checkpoint
    dtype: torch.dtype
    route: Route
    feed: dict[str, Tensor]

    @classmethod
    def behind(cls, backend: Backend, source: AnyPath | None) -> Self:
        """The model of the backend's bundle. `source` is the pipeline's folder, if it has moved.

        The call is the export's example, cut or repeated to the nearest sizes that an engine covers.
        """
        bundle, manifest = backend.bundle, backend.bundle.manifest
        build, checkpoint = behind(bundle, source)
        recorded = Example.of(bundle).inputs
        sizes = dimension_sizes(manifest.inputs, {name: x.shape for name, x in recorded.items()})
        for name in sizes.keys() & backend.bounds.keys():
            sizes[name] = min(max(backend.bounds[name][0], sizes[name]), backend.bounds[name][-1])
        feed = {name: resized(recorded[name], spec.sized(sizes)) for name, spec in manifest.inputs.items()}
        measure_module(manifest.inputs, feed, manifest.source.guards)
        route = manifest.route(bundle.shared_model.graph)
        return cls(build, checkpoint, dtypes.TORCH[manifest.options.dtype], route, feed)

    def arguments(self) -> dict[str, Any]:
        """The call's arguments by name, in new containers: a video VAE writes to its `feat_cache`."""
        return {name: decoded(value, self.feed.__getitem__) for name, value in self.route.call.arguments.items()}

    def layers(self, bundle: Bundle) -> dict[str, StageRecord]:
        """The layers to check one by one. There are none without blocks, or if the call changes its arguments."""
        if self.route.updates or all(stage.kind != "block" for stage in bundle.manifest.stages):
            return {}
        return layers_of(bundle.manifest, bundle.shared_model.graph, self.build(self.dtype))

    def run_whole(self) -> Example:
        """Run the model in the bundle's dtype for the baseline, and in a wider one for the reference."""
        wider = torch.float64 if self.dtype == torch.float32 else torch.float32
        return Example(self.feed, self._outputs(self.dtype), self._outputs(wider))

    def _outputs(self, dtype: torch.dtype) -> dict[str, Tensor]:
        model, call = StreamedModel(self.checkpoint, self.build, dtype), self.route.call
        arguments = moved(cast_floats(self.arguments(), dtype), model.device)
        with running_pytorch(), torch.inference_mode(), model.arithmetic():
            outputs = call.outputs(model.self_loading()(**arguments))
        for name, content in self.route.updates.items():
            outputs |= call.model_copy(update={"result": content}).outputs(arguments[name])
        return {name: x.cpu() for name, x in outputs.items()}
