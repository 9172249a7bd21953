"""Qwen-Image 2.1, which also edits. Its original names are diffusers', but ComfyUI joins two layers of the MLP."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from trt_attn.families import shapes_of
from trt_attn.families.base import Family, Pictures, Pipeline, Ranges, Shapes
from trt_attn.families.editing import MEGAPIXEL, Editing, with_area
from trt_attn.families.naming import names, split
from trt_attn.families.qwen21_attention import PrefixProcessor, with_visible_keys
from trt_attn.sizes import Size

_MLP = "transformer_blocks.#.img_mlp."
_SLOT = 32  # pixels along each side of the text encoder's token for a reference image


def _tokens(pipe: Any, prompt: str) -> int:
    return len(pipe.processor.tokenizer(pipe.prompt_template_t2i.format(prompt or " ")).input_ids) - pipe._drop_idx


def _tokens_with_images(pipe: Any, prompt: str, sizes: Sequence[Size]) -> int:
    labels = " ".join(f"<image{index + 1}><|vision_start|><|image_pad|><|vision_end|>" for index in range(len(sizes)))
    return _tokens(pipe, labels + (prompt or " ")) + sum(size.tokens(_SLOT) - 1 for size in with_area(sizes))


def _sigmas(pipe: Any, steps: int) -> dict[str, Any]:
    """A pipeline that has `sample_sigmas` ignores `num_inference_steps`, so another count needs the usual sigmas."""
    own = pipe.config.sample_sigmas
    return {} if not own or len(own) == steps else {"sigmas": np.linspace(1, 1 / steps, steps).tolist()}


class QwenImage21(Family):
    class_name = "QwenImage21Transformer2DModel"
    signatures = ("txt_in.text_norm.weight",)
    original_names = names({"gate_up": split({"gate_layer": 1, "proj": 1})}, _MLP, _MLP)
    sensitive_blocks = 2
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "QwenImage21Pipeline": Pipeline(
            _tokens,
            guidance="true_cfg_scale",
            negative_prompt=" ",
            editing=Editing(
                with_area, most_images=10, count_tokens=_tokens_with_images, text_tokens=MEGAPIXEL // _SLOT**2 + 16
            ),
            pad_multiple=1,
            step_distilled=lambda pipe, config: bool(pipe.config.sample_sigmas),
            distilled_steps=lambda pipe: len(pipe.config.sample_sigmas),
            guides_by_default=False,
            step_arguments=_sigmas,
            variations=({"image": Pictures(1)}, {"image": Pictures(2)}),
        )
    }

    @property
    def default_ranges(self) -> Ranges:
        return Ranges()

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        """Its processor is diffusers' own, until it is given `block_arguments`."""
        model = super().model(dtype)
        for block in model.transformer_blocks:
            block.attn.set_processor(PrefixProcessor())
        return model

    def block_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return with_visible_keys(arguments)

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, channels = shapes["img_in.weight"]
        return shapes_of.heads(shapes, "transformer_blocks.0.attn") | {
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0],
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "context_in_dim": shapes["txt_in.text_norm.weight"][0],
            "mlp_ratio": shapes["transformer_blocks.0.img_mlp.proj.weight"][0] // width,
        }
