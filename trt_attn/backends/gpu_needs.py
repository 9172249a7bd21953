"""Works out what a bundle and its pipeline need of a GPU's memory, from their files' headers."""

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from trt_attn.backends.gpu_plan import tokens_in
from trt_attn.backends.shared_weights import shared_weights
from trt_attn.formats import engines
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.formats.gpu_needs import GpuNeeds, PipelineNeeds
from trt_attn.formats.manifest import Manifest, StageRecord
from trt_attn.formats.schema import dynamic_dimensions
from trt_attn.formats.tensor_files import read_header, read_json
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import lora_inputs
from trt_attn.quantization.hardware import formats_for

Bounds = Mapping[str, Sequence[int]]  # from each dimension's smallest value to its largest

# For the blocks' weights. An NVFP4 model keeps its modulation layers in FP8, and has low-rank branches.
_BYTES_PER_WEIGHT = {"fp8": 1.0, "int8": 1.0, "nvfp4": 0.71}
_HIDDEN_STATES = 20  # hidden states of a block's width that TensorRT reserves per token; see docs/measurements.md
_NVFP4_HIDDEN_STATES = 28  # NVFP4's quantisers read their inputs in fp32.
_MODULATION_COPIES = 3  # A modulation for each token, as in Wan's TI2V-5B, is kept in 16 bits and again in fp32.
_VAE_FEATURE_MAPS = {"image": 10, "video": 20}  # alive at once, each as wide as the decoder's last stage
_DECODED_FRAMES = 4  # A video's VAE decodes one latent frame at a time.


def for_new_engine(bundle: Bundle, graph: ir.Graph, bounds: Bounds, arch: str | None, streams: bool) -> GpuNeeds:
    """Estimate the needs of an engine that is not built yet. `arch` is the target GPU's, like sm_89, if known."""
    smaller = {format: _quantized_bytes(bundle, format) for format in formats_for(arch)} if arch else {}
    weights = stored_bytes(bundle)
    return _for_graph(bundle, graph, bounds, weights).model_copy(
        update={
            "quantized_weights": {format: size for format, size in smaller.items() if size < 0.9 * weights},
            "quantized_per_token": {format: _bytes_per_token(bundle, graph, bounds, [format]) for format in smaller},
            "streaming": "unsupported" if bundle.manifest.shares_weights else "on" if streams else "off",
        }
    )


def for_engine(bundle: Bundle, graph: ir.Graph, engine: engines.Engine, bounds: Bounds) -> GpuNeeds:
    """Estimate a built engine's needs within `bounds`, scaling TensorRT's activation size if `build` recorded it."""
    record = engines.read_record(engine.path)
    needs = for_new_engine(bundle, graph, bounds, engine.config.arch, engine.config.weight_streaming)
    known: dict[str, int] = {"weights": record.bytes} if bundle.manifest.has_fixed_inputs else {}
    if record.run and bundle.manifest.source.family:
        largest = tokens_in({name: ends[-1] for name, ends in _used(bundle, engine.config.bounds).items()})
        known["per_token"] = math.ceil(record.run.activation_bytes / largest) + _input_bytes_per_token(bundle)
    return needs.model_copy(update=known)


def for_ort(bundle: Bundle, graph: ir.Graph, bounds: Bounds) -> GpuNeeds:
    needs = _for_graph(bundle, graph, bounds, widened_bytes(bundle))
    return needs.model_copy(update={"per_token": needs.per_token * len(bundle.graphs())})  # Each session keeps its own.


def for_pipeline(
    files: Sequence[Path],
    bundle: Bundle,
    most_pixels: int,
    exported: Mapping[str, Bundle] | None = None,
    on_ort: bool = False,
) -> PipelineNeeds:
    """Estimate the needs of the parts around the transformer, in the bundle's dtype. A video's VAE is fp32.

    `files` has the PyTorch parts' weights, and the VAE's config.json. `exported` has the parts that are bundles.
    """
    itemsize = dtypes.TORCH[bundle.manifest.options.dtype].itemsize
    vae_itemsize = 4 if bundle.manifest.makes_video else itemsize
    weights = {name: (widened_bytes if on_ort else stored_bytes)(part) for name, part in (exported or {}).items()}
    encoders, vae = list[int](), [weights.pop("vae", 0)]
    for file in files:
        if file.suffix == ".safetensors":
            width = vae_itemsize if file.parent.name == "vae" else itemsize
            sizes = [width * math.prod(tensor.shape) for tensor in read_header(file)[0].values()]
            (encoders if file.parent.name.startswith("text_encoder") else vae).extend(sizes)
    config = next((file for file in files if file.match("vae/config.json")), None)
    frames = _DECODED_FRAMES if bundle.manifest.makes_video else 1
    return PipelineNeeds(
        text_encoders=sum(encoders),
        exported=weights,
        largest_layer=max(encoders, default=0),
        vae=sum(vae),
        per_pixel=vae_itemsize * decoder_elements_per_pixel(read_json(config)) if config else 0,
        most_pixels=most_pixels * frames,
    )


def decoder_elements_per_pixel(config: Mapping[str, object]) -> int:
    """The most elements per pixel that a VAE with this diffusers config holds at once while it decodes."""
    if isinstance(channels := config.get("decoder_block_out_channels") or config.get("block_out_channels"), list):
        return _VAE_FEATURE_MAPS["image"] * int(channels[0])
    width = config.get("decoder_base_dim") or config.get("base_dim")
    return _VAE_FEATURE_MAPS["video"] * (width if isinstance(width, int) else 128)


def stored_bytes(bundle: Bundle) -> int:
    """The size of the model's weights, once all its graphs are loaded."""
    if not bundle.manifest.source.component and not bundle.manifest.source.more_graphs:
        return bundle.manifest.weights_bytes
    return _loaded_bytes(bundle, lambda _, tensor: tensor.nbytes)


def widened_bytes(bundle: Bundle) -> int:
    """The same, once any quantised ones are widened to 16 bits."""
    if not any(graph.manifest.formats() for graph in bundle.graphs()):
        return stored_bytes(bundle)
    return _loaded_bytes(bundle, lambda _, tensor: max(tensor.nbytes, 2 * tensor.size))


def _loaded_bytes(bundle: Bundle, size_of: Callable[[str, ir.TensorProtocol], float]) -> int:
    """A shared weight counts once, and any other for each graph that has it. Those in PyTorch count too."""
    sizes: dict[Hashable, float] = {}
    for graph in bundle.graphs():
        shared = shared_weights(graph)
        for name, value in graph.shared_model.graph.initializers.items():
            if (tensor := value.const_value) is not None:
                sizes[shared[name][0] if name in shared else (graph.path, name)] = size_of(name, tensor)
    in_pytorch = bundle.path / PYTORCH_WEIGHTS
    return int(sum(sizes.values())) + (in_pytorch.stat().st_size if in_pytorch.is_file() else 0)


def activation_bytes_per_token(graph: ir.Graph, stages: Sequence[StageRecord], formats: Sequence[str] = ()) -> int:
    """Estimate activations as a multiple of the blocks' width. Returns 0 for a graph without blocks."""
    values = ir.convenience.create_value_mapping(graph)
    streams = [values[name] for stage in stages if stage.kind == "block" for name in stage.outputs.values()]
    hidden_states = _NVFP4_HIDDEN_STATES if "nvfp4" in formats else _HIDDEN_STATES
    conditions = [
        values[value]
        for stage in stages
        if stage.kind == "block"
        for name, value in stage.inputs.items()
        if name not in stage.outputs and re.match(r"\[batch,image_tokens\b", str(values[value].shape))
    ]
    modulation = _MODULATION_COPIES * max(map(_row_bytes, conditions), default=0)
    return hidden_states * max(map(_row_bytes, streams), default=0) + modulation


def _bytes_per_token(bundle: Bundle, graph: ir.Graph, bounds: Bounds, formats: Sequence[str]) -> int:
    if bundle.manifest.has_fixed_inputs:
        return activation_bytes_per_token(graph, bundle.manifest.stages, formats) + _input_bytes_per_token(bundle)
    largest = {name: ends[-1] for name, ends in _used(bundle, bounds).items()}
    tokens = 1 if bundle.manifest.source.ranges else tokens_in(largest)
    return math.ceil(_call_bytes(graph, bundle.manifest, largest, formats) / tokens)


def _call_bytes(graph: ir.Graph, manifest: Manifest, sizes: Mapping[str, int], formats: Sequence[str]) -> int:
    """For a graph whose dimensions may have any names: its widest block's activations, its inputs and its outputs.

    Those include any cache of K and V. A graph without blocks counts as 0.
    """

    def size_of(value: ir.Value) -> int:
        lengths = (size if isinstance(size, int) else size.evaluate(sizes) for size in value.shape or ())
        return int(value.dtype.itemsize if value.dtype else 0) * math.prod(x for x in lengths if isinstance(x, int))

    values = ir.convenience.create_value_mapping(graph)
    blocks = [[values[name] for name in stage.outputs.values()] for stage in manifest.stages if stage.kind == "block"]
    if not blocks:
        return 0
    streams = max(sum(size_of(value) for value in block if len(value.shape or ()) == 3) for block in blocks)
    ends = [*(values[name] for name in manifest.inputs), *graph.outputs]
    return (_NVFP4_HIDDEN_STATES if "nvfp4" in formats else _HIDDEN_STATES) * streams + sum(map(size_of, ends))


def _for_graph(bundle: Bundle, graph: ir.Graph, bounds: Bounds, weights: int) -> GpuNeeds:
    manifest = bundle.manifest
    graphs = [graph, *(other.shared_model.graph for other in bundle.graphs()[1:])]
    # A learned graph's dimensions are not the options' values: guidance may double its batch. It counts as one token.
    used = {} if manifest.source.ranges else _used(bundle, bounds)
    return GpuNeeds(
        weights=weights,
        lora_inputs=sum(_row_bytes(value) for own in graphs for value in lora_inputs(own)),
        per_token=_bytes_per_token(bundle, graph, bounds, manifest.formats()),
        ranges={name: (ends[0], ends[-1]) for name, ends in used.items()},
        patch=manifest.patch,
    )


def _used(bundle: Bundle, bounds: Bounds) -> Bounds:
    dynamic = dynamic_dimensions(bundle.manifest.inputs)
    return {name: ends for name, ends in bounds.items() if name in dynamic}


def _input_bytes_per_token(bundle: Bundle) -> int:
    """A runner keeps a copy of each input. A ControlNet's residuals are each as large as a hidden state."""
    specs = [spec for spec in bundle.manifest.inputs.values() if "image_tokens" in spec.shape]
    return sum(
        dtypes.to_torch(spec.dtype).itemsize * math.prod(size for size in spec.shape if isinstance(size, int))
        for spec in specs
    )


def _row_bytes(value: ir.Value) -> int:
    assert value.dtype is not None and value.shape is not None
    return int(value.dtype.itemsize * math.prod(size for size in value.shape if isinstance(size, int)))


def _quantized_bytes(bundle: Bundle, format: str) -> int:
    """The size of the bundle's weights after an export with `--quantize format`."""
    stages = (stage for graph in bundle.graphs() for stage in graph.manifest.stages)
    blocks = tuple(f"{stage.path}." for stage in stages if stage.kind == "block")

    def size_of(name: str, tensor: ir.TensorProtocol) -> float:
        is_quantized = len(tensor.shape) == 2 and name.startswith(blocks)
        return min(tensor.nbytes, tensor.size * _BYTES_PER_WEIGHT[format]) if is_quantized else tensor.nbytes

    return _loaded_bytes(bundle, size_of)
