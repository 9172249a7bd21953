"""The PyTorch model behind one graph that has no fixed inputs, and a call of it that the backend covers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from trt_attn.backends.base import Backend
from trt_attn.backends.example_inputs import resized
from trt_attn.backends.runner import Feed
from trt_attn.backends.signature import measure_module
from trt_attn.comparison.layers import layers_of
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.component.runs import Blocks
from trt_attn.exporter.device import moved, running_pytorch
from trt_attn.exporter.pipeline.source import behind
from trt_attn.exporter.pytorch_model import StreamedModel, cast_floats
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.manifest import StageRecord
from trt_attn.formats.routes import Route
from trt_attn.formats.schema import dimension_sizes
from trt_attn.ops import dtypes


@dataclass(frozen=True)
class ComponentModel:
    build: Callable[[torch.dtype], nn.Module]  # without weights
    checkpoint: Checkpoint
    dtype: torch.dtype
    route: Route
    outputs: list[str]  # the graph's
    feed: Feed

    @classmethod
    def behind(cls, backend: Backend, source: AnyPath | None) -> Self:
        """The model of a pipeline's text encoder or VAE. `source` is the pipeline's folder, if it has moved."""
        return cls.of(backend.bundle, *behind(backend.bundle, source)).with_example(backend)

    @classmethod
    def of(cls, bundle: Bundle, build: Callable[[torch.dtype], nn.Module], checkpoint: Checkpoint) -> Self:
        """Without a call, as yet."""
        graph, manifest = bundle.shared_model.graph, bundle.manifest
        outputs = [str(value.name) for value in graph.outputs]
        return cls(build, checkpoint, dtypes.TORCH[manifest.options.dtype], manifest.route(graph), outputs, {})

    def with_example(self, backend: Backend) -> Self:
        """With the export's example, cut or repeated to the nearest sizes that an engine covers."""
        manifest, recorded = backend.bundle.manifest, Example.of(backend.bundle).inputs
        sizes = dimension_sizes(manifest.inputs, {name: x.shape for name, x in recorded.items()})
        bounds = {name: backend.bounds[name] for name in sizes.keys() & backend.bounds.keys()}
        sizes |= {name: min(max(ends[0], sizes[name]), ends[-1]) for name, ends in bounds.items()}
        if not all(guard.holds(sizes) for guard in manifest.source.guards):  # An engine's smallest sizes agree.
            sizes |= {name: ends[0] for name, ends in bounds.items()}
        feed = {name: resized(recorded[name], spec.sized(sizes)) for name, spec in manifest.inputs.items()}
        measure_module(manifest.inputs, feed, manifest.source.guards)
        return replace(self, feed=feed)

    def as_graph(self, dtype: torch.dtype) -> nn.Module:
        """The part of the model that the graph replaces, without weights. It takes and gives the graph's tensors.

        Each call gets new containers, since a model may write to its cache.
        """

        def outputs_of(_: nn.Module, __: Any, arguments: dict[str, Any], result: Any) -> dict[str, Tensor]:
            found = self.route.outputs(result, arguments)
            if self.route.blocks:  # The last output stands for all in the cost of quantising: the widest stream.
                found = dict(sorted(found.items(), key=lambda item: (item[1].ndim == 3, item[1].numel())))
            return {name: x for name, x in found.items() if name in self.outputs}

        module = Blocks(self.build(dtype), list(self.route.blocks)) if self.route.blocks else self.build(dtype)
        module.register_forward_pre_hook(lambda _, __, feed: ((), self.route.arguments_for(feed)), with_kwargs=True)
        module.register_forward_hook(outputs_of, with_kwargs=True)
        return module

    def layers(self, bundle: Bundle) -> dict[str, StageRecord]:
        """The layers to check one by one. There are none without blocks that can run alone."""
        if all(stage.kind != "block" for stage in bundle.manifest.stages):
            return {}
        return layers_of(bundle.manifest, bundle.shared_model.graph, self.as_graph(self.dtype))

    def paths(self, bundle: Bundle) -> list[str]:
        """What --layers and --tolerance can name."""
        return list(self.layers(bundle) or bundle.manifest.expected_ops())

    def run_whole(self) -> Example:
        """Run the model in the bundle's dtype for the baseline, and in a wider one for the reference."""
        wider = torch.float64 if self.dtype == torch.float32 else torch.float32
        return Example(self.feed, self.run(self.feed, self.dtype), self.run(cast_floats(self.feed, wider), wider))

    def run(self, feed: Feed, dtype: torch.dtype) -> dict[str, Tensor]:
        model = StreamedModel(self.checkpoint, self.as_graph, dtype)
        with running_pytorch(), torch.inference_mode(), model.arithmetic():
            return moved(model.self_loading()(**moved(feed, model.device)), "cpu")
