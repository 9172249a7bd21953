"""Every argument and setting of each diffusers class is accounted for, so a release that adds one fails here."""

import inspect

import diffusers
import pytest
import torch

from tests.exporter.models import TI2V
from tests.runtime.test_load import loaded_with_example
from trt_attn import TrtAttnError
from trt_attn.families import FAMILIES, FixedInputFamily
from trt_attn.formats.migrations import for_graph
from trt_attn.ops.contract import Spec

FIXED = [name for name, family in FAMILIES.items() if issubclass(family, FixedInputFamily)]
CONTROLNET = "controlnet_block_samples controlnet_single_block_samples"
SIZES = "in_channels num_layers num_attention_heads attention_head_dim"
FLUX = f"{SIZES} num_single_layers joint_attention_dim axes_dims_rope"
# For each class: cases whose examples use all the arguments that a graph can take, those that none can, its settings.
KNOWN = {
    "FluxTransformer2DModel": (
        ["fill with controlnet", "ip adapters"],
        "",
        f"{FLUX} patch_size out_channels pooled_projection_dim guidance_embeds",
    ),
    "Flux2Transformer2DModel": (
        ["flux2 dev"],
        "joint_attention_kwargs kv_cache kv_cache_mode num_ref_tokens ref_fixed_timestep",
        f"{FLUX} patch_size out_channels timestep_guidance_channels mlp_ratio rope_theta eps guidance_embeds",
    ),
    "Flux3Transformer2DModel": (
        ["flux3"],
        "attention_kwargs",
        f"{FLUX} cond_in_channels timestep_channels mlp_ratio rope_theta eps flow_map",
    ),
    "ChromaTransformer2DModel": (
        ["chroma"],
        f"joint_attention_kwargs {CONTROLNET} controlnet_blocks_repeat",
        f"{FLUX} patch_size out_channels approximator_num_channels approximator_hidden_dim approximator_layers",
    ),
    "QwenImageTransformer2DModel": (
        ["qwen edit"],
        "attention_kwargs guidance controlnet_block_samples",
        f"{SIZES} patch_size out_channels joint_attention_dim axes_dims_rope guidance_embeds zero_cond_t "
        "use_additional_t_cond use_layer3d_rope",
    ),
    "WanTransformer3DModel": (
        ["wan from an image"],
        "attention_kwargs",
        f"{SIZES} patch_size out_channels text_dim freq_dim ffn_dim cross_attn_norm qk_norm eps image_dim "
        "added_kv_proj_dim rope_max_seq_len pos_embed_seq_len",
    ),
}


@pytest.mark.parametrize("name", FIXED)
def test_each_argument_of_forward_is_taken_or_refused_by_name(exported, name):
    cases, refused, _ = KNOWN[name]
    loaded = [loaded_with_example(exported(case)) for case in cases]
    taken, (model, arguments) = {key for _, each in loaded for key in each}, loaded[0]
    parameters = list(inspect.signature(getattr(diffusers, name).forward).parameters)[1:]
    assert set(parameters) == {*taken, *refused.split(), "return_dict"}
    assert list(inspect.signature(model.forward).parameters) == parameters
    for key in refused.split():
        for value in [{"new": 1}] if key.endswith("kwargs") else [torch.ones(1), [torch.ones(1)], 1]:
            with pytest.raises(TrtAttnError, match=key):
                model(**arguments | {key: value})


@pytest.mark.parametrize("name", FIXED)
def test_the_class_has_no_setting_that_the_exporter_was_not_written_for(name):
    assert set(inspect.signature(getattr(diffusers, name)).parameters) == set(KNOWN[name][2].split())


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("qwen edit", {"additional_t_cond": None}, "additional_t_cond is missing"),
        ("qwen edit", {"additional_t_cond": torch.tensor([2])}, r"additional_t_cond is \[2\], expected 0 or 1"),
        ("qwen edit", {"img_shapes": [(1, 2, 2)]}, "img_shapes is .*expected a list .* for each sample"),
        ("wan from an image", {"encoder_hidden_states_image": None}, "encoder_hidden_states_image is missing"),
        ("wan from an image", {"encoder_hidden_states": torch.ones(1, 9, 48)}, "max_sequence_length=512"),
        ("wan from an image", {"timestep": torch.ones(1, 5)}, r"timestep has the shape \[1, 5\], expected \[1\] or"),
        ("chroma", {"attention_mask": torch.full((1, 9), 0.5)}, "cannot honour this attention_mask"),
        ("chroma", {"attention_mask": (torch.arange(9) < 8).float()[None]}, "cannot honour this attention_mask"),
        ("ip adapters", {"joint_attention_kwargs": {"ip_adapter_masks": [1]}}, "cannot honour .*ip_adapter_masks"),
        ("ip adapters", {"joint_attention_kwargs": {"ip_adapter_image_embeds": []}}, "each of the 2 IP-Adapters"),
    ],
)
def test_a_value_that_the_graph_cannot_honour_is_refused(exported, case, change, message):
    model, arguments = loaded_with_example(exported(case))
    with pytest.raises(TrtAttnError, match=message):
        model(**arguments | change)


def test_the_graphs_of_an_earlier_release_are_fed_as_they_were():
    streams = {"hidden_states": torch.ones(1, 2, 64), "encoder_hidden_states": torch.ones(1, 3, 48)}
    chroma = for_graph(FAMILIES["ChromaTransformer2DModel"]({}), {"attention_mask": Spec("fp32", ("batch", "tokens"))})
    mask = torch.tensor([[1, 0.5, 0, 1, 1]])
    assert chroma.graph_inputs(streams | {"attention_mask": mask}).keys() == {*streams, "attention_mask"}
    assert chroma.graph_inputs(streams)["attention_mask"].tolist() == [[0] * 5]
    with pytest.raises(TrtAttnError, match="this bundle adds it to the scores. Export it again"):
        chroma.graph_inputs(streams | {"attention_mask": mask.bool()})

    wan = for_graph(FAMILIES["WanTransformer3DModel"](TI2V), {"timestep": Spec("fp32", ("batch",))})
    video = {"hidden_states": torch.ones(1, 48, 2, 2, 2)}
    assert wan.graph_inputs(video | {"timestep": torch.tensor([[5.0, 5.0]])})["timestep"].tolist() == [5]
    with pytest.raises(TrtAttnError, match="a value for each token.*Export it again"):
        wan.graph_inputs(video | {"timestep": torch.tensor([[0.0, 5.0]])})
