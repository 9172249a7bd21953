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
from trt_attn.families import examples
from trt_attn.families.base import IMAGE, Bounds, Family, Pipeline, Ranges
from trt_attn.families.editing import MEGAPIXEL, Editing, cropped_to_megapixel
from trt_attn.sizes import Size

REFERENCE, REFERENCE_IDS = "image_cond_hidden_states", "image_cond_ids"
_ROPE_SCALE = 0.5  # of the rows and columns, in the pipelines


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


class Flux3(Family):
    class_name = "Flux3Transformer2DModel"
    block_lists = ("txt_mode_blocks", "mode_blocks.image", "mode_blocks.image_cond", "single_transformer_blocks")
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

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, references = self.model().config, self.example_lengths["reference_tokens"]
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

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, image = super().graph_inputs(arguments), arguments[IMAGE]
        if REFERENCE in inputs and inputs[REFERENCE].shape[1:2] == (1,):
            raise InputError(f"{REFERENCE} has one token, which to the graph means none. Use a larger reference image.")
        if inputs.keys() & {REFERENCE, REFERENCE_IDS}:
            return inputs
        return inputs | {
            REFERENCE: image.new_zeros(len(image), 1, self.setting("cond_in_channels")),
            REFERENCE_IDS: image.new_zeros(1, len(self.setting("axes_dims_rope")), dtype=torch.float32),
        }
