"""All code that exists only for files that earlier releases stored. The rest of the source sees today's form.

A JSON document is upgraded in memory as it is read, and its file stays as it is. Each upgrade leaves a current
document alone. The functions after those are for what a document alone cannot settle.
"""

import filecmp
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import PIPELINES, FixedInputFamily
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.chroma import HIDE, MASK, Chroma
from trt_attn.families.wan import Wan
from trt_attn.ops.nodes import node_inputs
from trt_attn.quantization.linear import INPUT_UNIT, WEIGHT_UNIT
from trt_attn.quantization.nodes import E4M3, TypedWriter

Content = dict[str, Any]  # a document's JSON, before validation


def upgraded(kind: str, content: Content, file: Path) -> Content:
    """Return `content` in today's form. `kind` is the name of its `Document` class, and `file` is where it lies.

    Content that is too damaged to upgrade is returned as it is, so that validation can name the bad key.
    """
    if kind not in _UPGRADES:
        return content
    result = deepcopy(content)
    try:
        for upgrade in _UPGRADES[kind]:
            upgrade(result, file)
    except (AttributeError, LookupError, TypeError, ValueError):
        return content
    return result


def _name_block_arguments(manifest: Content, file: Path) -> None:
    """Up to 0.2.0 each family's stages were written by hand, and did not record the arguments of diffusers' blocks.

    An input that is left out of `arguments` here, such as a rotary table, has another form than the block's own.
    """
    family = manifest["source"]["family"]
    joins_streams = family in ("FluxTransformer2DModel", "Flux3Transformer2DModel")  # in each single block's `forward`
    for stage in manifest["stages"]:
        if stage["kind"] != "block" or "returns" in stage:
            continue
        streams = {name: name for name in stage["outputs"]}
        if len(streams) == 1:
            streams = {
                name: f"{TEXT}+{IMAGE}" if name == "joint_states" and joins_streams else IMAGE for name in streams
            }
        conditions = {name: name for name in ("temb", "temb_mod", "temb_mod_img", "temb_mod_txt")}
        conditions |= {f"{stage['path']}.temb": "temb", "modulation": "temb"}
        conditions |= {name: "temb_mod" for name in stage["inputs"] if name.startswith("early_stream_modulations.")}
        if "zero_temb" in stage["inputs"]:  # Qwen-Image-Edit's block takes both times as one tensor.
            del conditions["temb"]
        if family == "WanTransformer3DModel" and "encoder_hidden_states_image" not in stage["inputs"]:
            conditions[TEXT] = TEXT
        names = conditions | streams
        stage["arguments"] = {names[name]: value for name, value in stage["inputs"].items() if name in names}
        stage["inputs"] = {streams.get(name, name): value for name, value in stage["inputs"].items()}
        stage["outputs"] = {streams[name]: value for name, value in stage["outputs"].items()}
        results = [{"tensor": part} for name in stage["outputs"] for part in name.split("+")]
        stage["returns"] = {"tuple": results} if results[1:] else results[0]
        for op in (op for op in stage["ops"] if op["op_type"] == "FusedQKNormRope"):
            layers = {"qkv": ["to_q", "to_k", "to_v"], "q_weight": ["norm_q"], "k_weight": ["norm_k"]}
            if family == "Flux2Transformer2DModel" and stage["path"].startswith("single"):
                layers["qkv"] = ["to_qkv_mlp_proj"]
            if "txt_qkv" in op["inputs"]:
                layers["txt_qkv"] = ["add_q_proj", "add_k_proj", "add_v_proj"]
                layers |= {"txt_q_weight": ["norm_added_q"], "txt_k_weight": ["norm_added_k"]}
            op["weights"] = {name: [f"{layer}.weight" for layer in own] for name, own in layers.items()}


def _name_stock_attention(record: Content, file: Path) -> None:
    """0.1.0 recorded an engine with no plugins as `native`."""
    if record["recipe"]["launcher"] is None and record["recipe"]["attention"] == "native":
        record["recipe"]["attention"] = "stock"


def _link_versions(deployment: Content, file: Path) -> None:
    """0.1.0 had no rollback, so a version replaced the one before it, and kept the newest `text_to_image`."""
    if "replaced" in deployment:
        return
    version = int(file.parent.name)

    def newest_before(model: Path) -> int | None:
        numbers = [int(entry.name) for entry in model.glob("*/") if entry.name.isdecimal()]
        return max((number for number in numbers if number < version), default=None)

    deployment["replaced"] = newest_before(file.parent.parent)
    deployment["text_to_image"] = None if deployment["pipeline"] else newest_before(_images_model(file))


def _record_transformer_only(deployment: Content, file: Path) -> None:
    """0.2.0 did not record the option. It also dropped a LoRA's text-encoder keys if there was no `text_to_image`."""
    if "transformer_only" in deployment:
        return
    deployment["transformer_only"] = deployment["pipeline"] is None
    if not (deployment["pipeline"] or deployment["text_to_image"]):
        deployment["incomplete_loras"] = deployment.get("loras") or []


def _record_padding(deployment: Content, file: Path) -> None:
    """Up to 0.2.0, prompts were padded only as far as --text-tokens. Keep that length, so that images do not change."""
    if "padded_text" in deployment:
        return
    pipeline = deployment["pipeline"]
    kept_file = _images_model(file) / str(deployment["text_to_image"]) / file.name
    if pipeline is None and kept_file.is_file():
        pipeline = json.loads(kept_file.read_bytes())["pipeline"]
    if pipeline is None:
        return
    fewest, most = deployment["ranges"]["text_tokens"]
    length = min(max(fewest, 512), most)
    deployment["padded_text"] = [length, length]
    traits = PIPELINES[pipeline["class"]]
    if traits.pad_multiple is None and 0 < length < traits.max_sequence_length:
        deployment["settings"]["max_sequence_length"] = length


def _record_skipping(deployment: Content, file: Path) -> None:
    """Up to 0.2.0, the first-block cache was the only way to skip steps, and only the option was recorded."""
    if "skipping" not in deployment and (threshold := deployment["settings"].get("cache_threshold")):
        deployment["skipping"] = {"cache_threshold": threshold}


def _images_model(deployment_file: Path) -> Path:
    return deployment_file.parent.parent.parent / "text_to_image"


_UPGRADES: dict[str, list[Callable[[Content, Path], None]]] = {
    "Manifest": [_name_block_arguments],
    "EngineRecord": [_name_stock_attention],
    "Deployment": [_link_versions, _record_transformer_only, _record_padding, _record_skipping],
}


def for_graph(family: FixedInputFamily, inputs: Mapping[str, Any]) -> FixedInputFamily:
    """The family as it feeds a graph with those inputs. Two graphs of 0.1.0 had other inputs than today's."""
    if isinstance(family, Chroma) and HIDE not in inputs:
        return _ChromaWithAddedMask(family.config)
    if isinstance(family, Wan) and family.has_token_times and len(inputs["timestep"].shape) == 1:
        return _WanWithOneTime(family.config)
    return family


class _ChromaWithAddedMask(Chroma):
    """The graph adds the mask's outer product to the scores, as diffusers does with a mask of floats."""

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, image = FixedInputFamily.graph_inputs(self, arguments), arguments[IMAGE]
        mask = inputs.get(MASK, image.new_zeros(len(image), arguments[TEXT].shape[1] + image.shape[1]))
        if not mask.is_floating_point():
            raise InputError(f"{MASK} is {mask.dtype}, but this bundle adds it to the scores. Export it again.")
        return inputs | {MASK: mask}


class _WanWithOneTime(Wan):
    """The graph of TI2V-5B takes a time for each sample, not for each token."""

    has_token_times = False


def pipeline_was_named(stored: Path, transformer_version: Path, new_source: Path) -> bool:
    """Whether --pipeline named the pipeline in `stored`, which 0.2.0 did not record.

    Assume so, unless it equals the pipeline around the new bundle's source or around the served bundle's source.
    """
    sources = [new_source]
    if (manifest := transformer_version / "bundle" / "manifest.json").is_file():
        sources.append(manifest.parent / json.loads(manifest.read_bytes())["source"]["path"])
    names = [str(file.relative_to(stored)) for file in stored.rglob("*") if file.is_file()]
    return all(filecmp.cmpfiles(stored, source.parent, names, shallow=False)[0] != names for source in sources)


def text_encoder_keys_file(images_version: Path, lora_name: str) -> Path:
    """Where 0.2.0 stored a LoRA's text-encoder keys: only in a version of `text_to_image`."""
    return images_version / "loras" / f"{lora_name}.safetensors"


def check_uncopied_lora(original: Path, manifest: Path) -> None:
    """Raises InputError if a merged LoRA may have been overwritten. 0.2.0 kept neither a copy of it nor its digest."""
    if original.stat().st_mtime > manifest.stat().st_mtime:
        raise InputError(
            f"The merged LoRA {original} is newer than the bundle, so it may have been overwritten. Export again, or, "
            f"if it is the same file, run: touch {manifest}"
        )


def move_scales_outside(graph: ir.Graph) -> int:
    """Move the per-tensor scales of FP8 layers out of Q/DQ, where 0.2.0 put them. Returns how many layers changed.

    TensorRT before 11.5 is reported to give NaN when it merges two such GEMMs that share an input.
    """
    count = 0
    for product in [node for node in graph if node.op_type == "MatMul"]:
        inputs = _chain(product.inputs[0], "Cast", "DequantizeLinear", "QuantizeLinear")
        weights = _chain(product.inputs[1], "Transpose", "Cast", "DequantizeLinear")
        if not inputs or not weights:
            continue
        codes, scale, *_ = node_inputs(weights[-1])
        if codes.dtype == E4M3 and str(codes.name).endswith(".codes") and scale.is_initializer() and scale.shape == []:
            _move_scales(graph, product, inputs[-1], inputs[-2], weights[-1])
            count += 1
    return count


def _chain(value: ir.Value | None, *op_types: str) -> list[ir.Node]:
    """Follow first inputs upward from `value` and return the producers, or [] unless their types are `op_types`."""
    nodes = []
    for op_type in op_types:
        if value is None or (node := value.producer()) is None or node.op_type != op_type:
            return []
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def _move_scales(graph: ir.Graph, product: ir.Node, quantize: ir.Node, dequantize: ir.Node, weight: ir.Node) -> None:
    g = TypedWriter(f"{product.name}/scales")
    result = product.outputs[0]
    values, input_scale = node_inputs(quantize)[:2]
    input_unit, weight_unit = g.constant(INPUT_UNIT["fp8"]), g.constant(WEIGHT_UNIT["fp8"])
    divisor = g("Div", input_scale, input_unit)
    factor = g("Mul", g("Div", node_inputs(weight)[1], weight_unit), divisor)
    quantize.replace_input_with(0, g("Div", values, divisor))
    for node, unit in ((quantize, input_unit), (dequantize, input_unit), (weight, weight_unit)):
        node.replace_input_with(1, unit)
    graph.insert_before(quantize, g.nodes)

    g = TypedWriter(f"{product.name}/scaled")
    assert result.dtype is not None
    scaled = g.cast(g("Mul", g.cast(result), factor), result.dtype)
    result.replace_all_uses_with(scaled, replace_graph_outputs=True)
    g.nodes[0].replace_input_with(0, result)
    graph.insert_after(product, g.nodes)
    name, result.name = result.name, f"{result.name}/unscaled"
    scaled.name, scaled.shape = name, result.shape
