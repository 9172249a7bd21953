"""The tensors and sizes that a deployment takes requests for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from trt_attn.backends.limits import OPTIONS, Limits
from trt_attn.backends.profile import Bounds, bounds_for, default_ranges, dimension_bounds
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature, measure_module
from trt_attn.backends.tensorrt.backend import engine_limits
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.families import pipeline_for
from trt_attn.families.base import TEXT_TOKENS
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import Engine
from trt_attn.formats.example import Example
from trt_attn.formats.repository import DTYPES, Settings
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops.nodes import spec_of
from trt_attn.sizes import parse_count, parse_range

_WARM_UP = {"image_tokens": 256, "text_tokens": 32}  # A warm-up without an engine may run on a CPU.


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    limits: Limits
    warm_up: Dimensions
    batches: bool  # whether requests could be joined
    graph_bounds: Mapping[str, Bounds] | None = None  # of the first graph's own dimensions, if `limits` has others

    @classmethod
    def of(
        cls, bundle: Bundle, graph: ir.Graph, engine: Engine | None, settings: Settings, pipeline: PipelineFiles | None
    ) -> Self:
        if bundle.manifest.source.family is None:
            return cls._of_module(bundle, graph, engine, settings)
        signature = Signature.of(bundle, graph)
        limits = _limits(bundle, signature, engine, settings, pipeline)
        preferred = _tuned_for(engine) if engine else _WARM_UP
        warm_up = {name: min(max(low, preferred.get(name, low)), high) for name, (low, high) in limits.ranges.items()}
        if "tokens" in signature.dynamic:
            warm_up["tokens"] = warm_up["text_tokens"] + warm_up["image_tokens"]
        fewest, most = limits.ranges["batch"]
        return cls(
            signature.inputs, {OUTPUT: signature.output}, limits, warm_up, signature.batches and fewest == 1 < most
        )

    @classmethod
    def of_pipeline(
        cls, bundle: Bundle, engines: Mapping[Path, Engine], settings: Settings, pipeline: PipelineFiles
    ) -> Self:
        """For a transformer whose calls were learned. Only its pipeline calls it, so it has no tensors.

        Raises InputError unless `engines`, by their graphs' folders, cover the limits.
        """
        patch, defaults, traits = bundle.manifest.patch, default_ranges(bundle), pipeline_for(pipeline.class_name)
        size = f"{patch}..{str(defaults.size).rpartition('..')[2]}" if settings.size is None else settings.size
        text_tokens = defaults.text_tokens if settings.text_tokens is None else settings.text_tokens
        bounds = dimension_bounds(patch, size, settings.batch or 1, text_tokens)
        ends = {name: (low, high) for name, (low, _, high) in bounds.items()}
        if bundle.manifest.makes_video:
            fewest, most = parse_range(settings.frames or defaults.frames, parse_count, int)
            ends["frames"] = fewest, most
        longest = ends["text_tokens"][1]
        longest = max(longest, traits.padded_lengths(longest, settings.max_sequence_length)[1])
        graphs = [graph for graph in bundle.graphs() if graph.manifest.source.ranges]
        needed = {graph.path: bounds_for(graph, size, 1, longest, settings.frames) for graph in graphs}
        for path in needed.keys() & engines.keys():
            covered = engines[path].config.bounds
            if any(high > covered[name][-1] for name, (_, _, high) in needed[path].items()):
                raise InputError(
                    f"{engines[path].path} does not cover {Limits.of_deployment(ends, patch).flags()}. Give deploy "
                    "the --size, --text-tokens and --frames that build had, or build again with these."
                )
        return cls({}, {}, Limits.of_deployment(ends, patch), {}, False, needed.get(bundle.path))

    @classmethod
    def _of_module(cls, bundle: Bundle, graph: ir.Graph, engine: Engine | None, settings: Settings) -> Self:
        """A module's interface. Only an engine limits its sizes.

        Requests are never joined, since nothing shows that the module's samples are independent.
        """
        for option, text in settings.ranges.items():
            if text is not None:
                raise InputError(
                    f"--{option} is for a diffusion transformer. Limit a module's sizes with build --range."
                )
        inputs = bundle.manifest.inputs
        outputs = {str(value.name): TensorSpec.of(spec_of(value)) for value in graph.outputs}
        for name, spec in (inputs | outputs).items():
            if spec.dtype not in DTYPES or not spec.shape:
                raise InputError(
                    f"{name} is {spec}, which cannot be served. "
                    f"Export a module where it has at least one dimension, and one of: {', '.join(DTYPES)}."
                )
        if engine:
            return cls(inputs, outputs, engine_limits(bundle, *engine), _tuned_for(engine), False)
        sizes = {name: 2 for spec in inputs.values() for name in spec.dynamic}  # the least that an export allows
        if bundle.manifest.source.example:
            sizes = measure_module(inputs, Example.of(bundle).inputs)
        return cls(inputs, outputs, Limits.of_deployment({}, bundle.manifest.patch), sizes, False)


def _tuned_for(engine: Engine) -> Dimensions:
    return {name: bounds[1] for name, bounds in engine.config.bounds.items()}


def _limits(
    bundle: Bundle, signature: Signature, engine: Engine | None, settings: Settings, pipeline: PipelineFiles | None
) -> Limits:
    """The ranges that were asked for, or else those of the engine, or else anything up to `build`'s defaults."""
    patch = bundle.manifest.patch
    ranges = settings.ranges
    largest = str(default_ranges(bundle).size).rpartition("..")[2]
    size = f"{patch}..{largest}" if settings.size is None else settings.size
    text_tokens = settings.text_tokens
    editing = pipeline_for(pipeline.class_name).editing if pipeline else None
    if text_tokens is None and editing and editing.text_tokens:  # Its text encoder sees the images too.
        longest = int(str(default_ranges(bundle).text_tokens).rpartition("..")[2])
        text_tokens = f"1..{max(longest, TEXT_TOKENS + editing.text_tokens * min(editing.most_images, 3))}"
    bounds = bounds_for(bundle, size, settings.batch, text_tokens, settings.frames)
    ends = {name: (low, high) for name, (low, _, high) in bounds.items() if name in signature.dynamic}
    limits = Limits.of_deployment(ends, patch)
    if engine is None:
        return limits
    covered = engine_limits(bundle, *engine)
    ends = {name: covered.ranges[name] if ranges.get(OPTIONS.get(name, "")) is None else ends[name] for name in ends}
    for side in (0, 1):
        covered.check({name: low_high[side] for name, low_high in ends.items()})
    return replace(limits, ranges=ends)
