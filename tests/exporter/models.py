"""Small diffusers models of every family, with seeded weights, and their tensors in the original naming."""

import re

import torch

from trt_attn.exporter.bundle_writer import BundleWriter
from trt_attn.exporter.options import checked_options
from trt_attn.exporter.transformer import trace_family
from trt_attn.families import FAMILIES

_COMMON = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128}
_FLUX = _COMMON | {"num_single_layers": 2, "joint_attention_dim": 48}
CONFIGS = {
    "flux1": ("FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": 24, "guidance_embeds": True}),
    "flux2": ("Flux2Transformer2DModel", _FLUX),
    "flux3": ("Flux3Transformer2DModel", _FLUX | {"flow_map": True}),
    "chroma": ("ChromaTransformer2DModel", _FLUX | {"approximator_hidden_dim": 64, "approximator_layers": 2}),
    "qwen": ("QwenImageTransformer2DModel", _COMMON | {"joint_attention_dim": 48}),
    "wan": ("WanTransformer3DModel", _COMMON | {"text_dim": 48, "ffn_dim": 320}),
}
RAISED = "transformer_blocks.1=fp32,single_*.0=fp32"
_ONE_HEAD = {"num_attention_heads": 1}
TI2V, CLIP = {"in_channels": 48, "out_channels": 48}, {"image_dim": 16, "added_kv_proj_dim": 128}
# The family, changes to its configuration, and the options of the export.
CASES = {
    "fill with controlnet": (
        "flux1",
        {"in_channels": 384, "out_channels": 64, "num_layers": 3},
        {"controlnet": "2,1", "precision": RAISED},
    ),
    "flux2 dev": ("flux2", {}, {}),
    "klein in fp16": ("flux2", {"guidance_embeds": False}, {"dtype": "fp16"}),
    "flux3": ("flux3", _ONE_HEAD | {"num_layers": 1}, {"max_lora_rank": 4}),
    "chroma": ("chroma", {}, {}),
    "qwen": ("qwen", {}, {}),
    "wan": ("wan", {}, {}),
    "qwen edit": ("qwen", _ONE_HEAD | {"zero_cond_t": True, "use_additional_t_cond": True}, {"dtype": "fp32"}),
    "wan from an image": ("wan", _ONE_HEAD | TI2V | CLIP, {"dtype": "fp32"}),
    "ip adapters": ("flux1", _ONE_HEAD | {"num_single_layers": 0, "ip_adapters": 2}, {"dtype": "fp32"}),
}


def seeded(family, dtype=torch.bfloat16, ip_adapters=0, **changes):
    import diffusers

    name, config = CONFIGS[family]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(diffusers, name)(**config | changes)
        for name, weight in model.named_parameters():
            if "norm" in name and name.endswith("weight") and weight.ndim == 1:  # Ones would hide a dropped weight.
                weight.uniform_(0.5, 2.5)
            elif re.search(r"(norm|_mod|time_proj|guidance_layer.out_proj).*bias", name):  # Open the gates.
                weight.normal_()
            elif "modulation" in name:
                weight.mul_(8)
            weight.data = weight.data.to(dtype)
        if ip_adapters:
            model._load_ip_adapter_weights([ip_adapter(model, seed) for seed in range(ip_adapters)], False)
    return model.eval().requires_grad_(False)


def ip_adapter(model, seed=0):
    """As `load_ip_adapter` takes it. Its images' embeddings have 16 channels, or 24, and so on by the seed."""
    generator, width = torch.Generator().manual_seed(seed), model.config.joint_attention_dim

    def linear(name, rows, columns):
        weight, bias = torch.randn(rows, columns + 1, generator=generator).div(columns**0.5).split([columns, 1], 1)
        return {f"{name}.weight": weight.bfloat16(), f"{name}.bias": bias[:, 0].bfloat16()}

    norm = {f"norm.{part}": (torch.rand(width, generator=generator) + 0.5).bfloat16() for part in ("weight", "bias")}
    blocks = [linear(f"{i}.to_{x}_ip", model.inner_dim, width) for i in range(model.config.num_layers) for x in "kv"]
    return {
        "image_proj": linear("proj", 4 * width, 16 + 8 * seed) | norm,
        "ip_adapter": {key: x for each in blocks for key, x in each.items()},
    }


def without_weights(family):
    """The family's assembled bf16 graph, whose weights are still inputs."""
    model = family.model(torch.bfloat16)
    return BundleWriter(trace_family(family, model, checked_options("bf16", None, False, False)), model, {}, None)


def original_tensors(model):
    """Runs the family's table backwards. `test_sources` checks the result with diffusers' own converters."""
    state, tensors = dict(model.state_dict()), {}
    family = FAMILIES[type(model).__name__]
    for old, targets in family.names_for({key: x.shape for key, x in state.items()}).items():
        for index in re.findall(r"^joint_blocks\.(\d+)", old) or "0123":
            for suffix in (".weight", ".bias", ""):
                keys = {new.replace("#", index) + suffix: rows for new, rows in targets.items()}
                if keys.keys() <= state.keys():
                    runs = {}
                    for key, rows in keys.items():
                        runs |= zip(rows, state.pop(key).chunk(len(rows)), strict=True)
                    tensors[old.replace("#", index) + suffix] = torch.cat([runs[rows] for rows in sorted(runs)])
    scales = r"(query_norm|key_norm|norms\.\d|\.[qk]norm|prenorm|postnorm|txtmlp\.0|last\.norm)\.weight"
    tensors = {re.sub(scales, r"\1.scale", key): x.clone() for key, x in (tensors | state).items()}
    return {key: x.flatten() if key.endswith(".mod.lin") else x for key, x in tensors.items()}
