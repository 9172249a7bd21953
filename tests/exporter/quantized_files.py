"""Quantised checkpoints, written by the libraries that write users' own."""

import json
from functools import cache

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.exporter.models import original_tensors, seeded

model_of = cache(seeded)
_META = "_quantization_metadata"


def as_tensor(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def comfy_layer(weight, format):
    """Its tensors, its settings, and its values as comfy-kitchen widens them."""
    from comfy_kitchen.backends.eager import quantization as kitchen

    weight, measured = weight.float(), {"input_scale": torch.tensor(0.02)}
    if format == "int8":
        codes, scales = kitchen.quantize_int8_convrot_weight(weight, 64)
        settings = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
        return (
            {"weight": codes, "weight_scale": scales},
            settings,
            kitchen.dequantize_int8_convrot_weight(codes, scales, 64),
        )
    if format == "fp8":
        codes = kitchen.quantize_per_tensor_fp8(weight, scale := weight.abs().max() / 448)
        meant = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
        return {"weight": codes, "weight_scale": scale} | measured, {"format": "float8_e4m3fn"}, meant
    codes, scales = kitchen.quantize_nvfp4(weight, overall := weight.abs().max() / 2688)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall} | measured
    return tensors, {"format": "nvfp4"}, kitchen.dequantize_nvfp4(codes, overall, scales, torch.float32)


def bfl_layer(weight, format):
    from diffusers.quantizers.bfl import utils

    if format == "fp8":
        codes, scales = utils.quantize_fp8r(weight)
        return {"weight": codes, "weight_scale": scales}, None, utils.dequantize_fp8r(codes, scales)
    codes, scales, overall = parts = utils.quantize_nvfp4(weight)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.tensor(0.02)}
    return tensors, None, utils.dequantize_nvfp4(*parts)


def write_single_file(path, family, layer_of, format, in_header=False, prefix="", change=None):
    """Quantises the blocks and the last modulation, whose halves diffusers swaps. Returns them widened."""
    tensors = original_tensors(model_of(family))
    meant, listed = dict(tensors), {}
    for key, x in meant.items():
        if x.ndim == 2 and ("blocks." in key or "adaLN" in key) and x.shape[1] % 64 == 0:
            layer, (own, settings, meant[key]) = key.removesuffix(".weight"), layer_of(x, format)
            tensors |= {f"{layer}.{word}": each for word, each in own.items()}
            if settings and in_header:
                listed[layer] = settings
            elif settings:
                tensors[f"{layer}.comfy_quant"] = as_tensor(settings)
    tensors = {prefix + key: x.contiguous() for key, x in (tensors | (change or {})).items() if x is not None}
    save_file(tensors, path, {_META: json.dumps({"format_version": "1.0", "layers": listed})} if listed else None)
    return meant


def write_gguf(path, family, kind):
    """As ComfyUI-GGUF's converter does: small tensors stay in F32, and rows that are not whole blocks are reshaped."""
    writer, meant, kind = gguf.GGUFWriter(path, "flux"), {}, gguf.GGMLQuantizationType[kind]
    for key, x in original_tensors(model_of(family)).items():
        values = x.float().numpy()
        if x.ndim != 2:
            writer.add_tensor(key, values)
            meant[key] = x.float()
            continue
        if x.shape[1] % 32:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(x.shape))
            values = values.reshape(-1, 256)
        writer.add_tensor(key, codes := gguf.quantize(values, kind), raw_dtype=kind)
        meant[key] = torch.from_numpy(gguf.dequantize(codes, kind)).view(x.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def write_modelopt(folder, recipe, **options):
    """Returns the weights before ModelOpt, and the tensors that it stored."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    from trt_attn.families import family_for
    from trt_attn.sizes import Size

    model = seeded("flux1", torch.float32, num_layers=1, num_single_layers=1, pooled_projection_dim=32)
    inputs = family_for({"_class_name": type(model).__name__, **model.config}).example_inputs(
        Size(32, 32), 1, 4, torch.Generator().manual_seed(0)
    )
    model.time_text_embed.guidance_embedder.linear_2.weight.zero_()  # ModelOpt stores 0 / 0 for it.
    original = {key: x.clone() for key, x in model.state_dict().items()}
    mtq.quantize(model, getattr(mtq, recipe), lambda each: each(**inputs))
    export_hf_checkpoint(model, export_dir=folder, **options)
    return original, load_file(folder / "diffusion_pytorch_model.safetensors")
