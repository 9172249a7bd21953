"""FLUX.3: the text, the image and the reference images each pass through blocks of their own, and then shared ones.

A graph has no optional inputs, and not every runtime takes an empty tensor. So a reference of one token stands for
none: the graph drops it before the shared blocks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import examples, shapes_of
from trt_attn.families.attention import FusedProcessor, FusedSelfAttnProcessor
from trt_attn.families.base import IMAGE, TEXT, Bounds, Pipeline, Ranges, Shapes
from trt_attn.families.bfl_names import mlp
from trt_attn.families.blocks import find_blocks
from trt_attn.families.editing import MEGAPIXEL, Editing, cropped_to_megapixel
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.layout import IDS, Arguments, Layout
from trt_attn.families.naming import names, swapped
from trt_attn.sizes import Size

REFERENCE, REFERENCE_IDS = "image_cond_hidden_states", "image_cond_ids"
_ROPE_SCALE = 0.5  # of the rows and columns, in the pipelines
_OWN_BLOCKS = {"txt_mode_blocks.": TEXT, "mode_blocks.image.": IMAGE, "mode_blocks.image_cond.": REFERENCE}
_MODULATIONS = [
    f"{kind}_stream_modulations.{mode}" for kind in ("early", "single") for mode in ("txt", "image", "image_cond")
]
_BLOCK = {
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}


def _flux3_tokens(pipe: Any, prompt: str) -> int:
    chat = [{"role": "user", "content": prompt}]
    text = pipe.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return len(pipe.tokenizer.tokenizer(text).input_ids)


def _flux3_references(sizes: Sequence[Size]) -> list[Size]:
    """One alone is padded to whole tokens, after it has shrunk in steps of 0.5% until that fits in 4 megapixels."""
    if len(sizes) > 1:
        return cropped_to_megapixel(sizes)
    scale = min(1.0, math.sqrt(4 * MEGAPIXEL / math.prod(sizes[0])), 4096 / max(sizes[0]))
    while math.prod(padded := [max(64, 16 * math.ceil(round(side * scale) / 16)) for side in sizes[0]]) > 4 * MEGAPIXEL:
        scale *= 0.995
    return [Size(*padded)]


_EDITING = Editing(_flux3_references, most_images=10, crops_back=True)
_PIPELINE = Pipeline(_flux3_tokens, editing=_EDITING, max_sequence_length=8192, pad_multiple=80)


class _Layout(Layout):
    options = "attention_kwargs"
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys((IMAGE, TEXT, *IDS, REFERENCE, REFERENCE_IDS), -2)

    def lengths(self, model: Any, given: Arguments) -> dict[str, int]:
        return {name: given[name].shape[1] for name in (TEXT, IMAGE, REFERENCE) if given.get(name) is not None}

    def streams(self, attention: str, lengths: Mapping[str, int]) -> tuple[str, ...]:
        return tuple(stream for blocks, stream in _OWN_BLOCKS.items() if attention.startswith(blocks)) or tuple(lengths)

    def mask(self, given: Arguments, tokens: int) -> None:
        return None


class Flux3(FixedInputFamily):
    class_name = "Flux3Transformer2DModel"
    signatures = ("early_stream_modulations.image.lin.weight", "early_stream_modulations.image.linear.weight")
    unused_tensors = ("repa_projectors.",)  # for training
    original_names = (
        names({"txt_in": "context_embedder", "final_layer.image.linear": "proj_out"})
        | names({"final_layer.image.adaLN_modulation.1": swapped("norm_out.linear")})
        | names({"image": "image", "image_cond": "image_cond"}, "emb_in.", "x_embedders.")
        | names({f"{path}.lin": f"{path}.linear" for path in _MODULATIONS})
        | mlp("time_in", "timestep_embedder")
        | mlp("ref_time_in", "target_timestep_embedder")
        | names(_BLOCK, "txt_mode_blocks.#.", "txt_mode_blocks.#.")
        | names(_BLOCK, "content_mode_blocks.image.#.", "mode_blocks.image.#.")
        | names(_BLOCK, "content_mode_blocks.image_cond.#.", "mode_blocks.image_cond.#.")
        | names(_BLOCK, "single_blocks.#.", "single_transformer_blocks.#.")
    )
    sibling_layers = ("^ref_time_in_", "^target_timestep_embedder_")  # Only the distilled model embeds a second time.
    layout = _Layout()
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"Flux3AttnProcessor": FusedSelfAttnProcessor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "Flux3ModularPipeline": _PIPELINE,
        "Flux3DistilledModularPipeline": replace(_PIPELINE, guided=lambda pipe: False),
    }
    example_lengths: Mapping[str, int] = {"reference_tokens": 6}

    @property
    def default_ranges(self) -> Ranges:
        """The prompt upsampler writes up to 3,584 tokens, and the template and the padding add a few more."""
        return Ranges(text_tokens="1..3680")

    @property
    def other_bounds(self) -> dict[str, Bounds]:
        """From no reference to 4 megapixels of them, tuned for one."""
        return {"reference_tokens": (1, 4096, 16384)}

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        (width, channels), block = shapes["x_embedders.image.weight"], "single_transformer_blocks.0"
        head_dim = shapes[f"{block}.attn.norm_q.weight"][0]
        return {
            "in_channels": channels,
            "cond_in_channels": shapes["x_embedders.image_cond.weight"][1],
            "num_layers": shapes_of.depth(shapes, "txt_mode_blocks"),
            "num_single_layers": shapes_of.depth(shapes, "single_transformer_blocks"),
            "attention_head_dim": head_dim,
            "num_attention_heads": width // head_dim,
            "joint_attention_dim": shapes["context_embedder.weight"][1],
            "timestep_channels": shapes["timestep_embedder.linear_1.weight"][1],
            "mlp_ratio": shapes[f"{block}.ff.linear_out.weight"][1] / width,
            "flow_map": "target_timestep_embedder.linear_1.weight" in shapes,
        }

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, references = self.settings, self.example_lengths["reference_tokens"]
        inputs = examples.streams(config, size.tokens(self.patch), batch, text_tokens, generator)
        inputs |= examples.ids(config, size, self.patch, text_tokens)
        inputs["img_ids"] *= _ROPE_SCALE
        inputs["txt_ids"][:, -1] = torch.arange(text_tokens)
        if references > 1:
            ids = examples.ids(config, Size.squarest(references, self.patch), self.patch, 0)["img_ids"] * _ROPE_SCALE
            ids[:, -1] = -1
            inputs[REFERENCE] = torch.randn(batch, references, config.cond_in_channels, generator=generator)
            inputs[REFERENCE_IDS] = ids
        return inputs | ({"target_timestep": inputs["timestep"] / 2} if config.flow_map else {})

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        texts, images, references = (inputs[name].shape[1] for name in (TEXT, IMAGE, REFERENCE))
        length = images + references * torch.sym_min(references - 1, 1)

        def own_block(_: Any, given: tuple[Any, ...]) -> Any:  # A stream's tokens all have one modulation.
            return given[0], given[1][:, :1], given[2]

        def shared_block(_: Any, positional: Any, given: dict[str, Any]) -> Any:
            cut = {
                "temb_mod": given["temb_mod"].narrow(1, 0, length),
                "temb_mod_context": given["temb_mod_context"][:, :1],
            }
            cut["image_rotary_emb"] = tuple(table.narrow(0, 0, texts + length) for table in given["image_rotary_emb"])
            return positional, given | cut

        def first_shared_block(_: Any, positional: Any, given: dict[str, Any]) -> Any:
            return positional, given | {IMAGE: given[IMAGE].narrow(1, 0, length)}

        for path, block in find_blocks(model).items():
            if path.startswith(tuple(_OWN_BLOCKS)):
                block.register_forward_pre_hook(own_block)
            else:
                block.register_forward_pre_hook(shared_block, with_kwargs=True)
        for block in model.single_transformer_blocks[:1]:
            block.register_forward_pre_hook(first_shared_block, with_kwargs=True)
        return inputs

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, image = super().graph_inputs(arguments), arguments[IMAGE]
        if REFERENCE in inputs and inputs[REFERENCE].shape[1:2] == (1,):
            raise InputError(f"{REFERENCE} has one token, which to the graph means none. Use a larger reference image.")
        if inputs.keys() & {REFERENCE, REFERENCE_IDS}:
            return inputs
        return inputs | {
            REFERENCE: image.new_zeros(len(image), 1, self.settings.cond_in_channels),
            REFERENCE_IDS: image.new_zeros(1, len(self.settings.axes_dims_rope), dtype=torch.float32),
        }
