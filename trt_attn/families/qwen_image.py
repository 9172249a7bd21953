"""Qwen-Image. Its `forward` takes the image's shape as a list, so the graph takes the rotary tables instead."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import examples, shapes_of
from trt_attn.families.attention import FusedProcessor, FusedQwenProcessor, from_rotations
from trt_attn.families.base import IMAGE, TEXT, ModelVariant, Pipeline, Shapes
from trt_attn.families.editing import Editing, with_area
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.layout import RESIDUALS, Arguments, Layout, check_mask_shape
from trt_attn.sizes import Size

MASK = "encoder_hidden_states_mask"
AT_TIME_ZERO = "modulate_index"  # with zero_cond_t, true for the reference images' tokens
ADDITIONAL = "additional_t_cond"  # with use_additional_t_cond, which of two embeddings is added to the time's
UNDECIDED = "_undecided"  # in a configuration: the settings that its single file could not show


def _qwen_tokens(pipe: Any, prompt: str) -> int:
    text = pipe.prompt_template_encode.format(prompt)
    return len(pipe.tokenizer(text).input_ids) - int(pipe.prompt_template_encode_start_idx)


def _with_images(pipe: Any, prompt: str, seen: Sequence[Size]) -> int:
    """Each image's one placeholder becomes a token for each of its merged patches."""
    reader = pipe.processor.image_processor
    patches = sum(reader.get_number_of_image_patches(size.height, size.width, {}) for size in seen)
    return _qwen_tokens(pipe, prompt) + int(patches // reader.merge_size**2) - len(seen)


def _edit_tokens(pipe: Any, prompt: str, sizes: Sequence[Size]) -> int:
    return _with_images(pipe, prompt, with_area(sizes))


def _edit_plus_tokens(pipe: Any, prompt: str, sizes: Sequence[Size]) -> int:
    labels = "".join(f"Picture {i + 1}: <|vision_start|><|image_pad|><|vision_end|>" for i in range(len(sizes)))
    return _with_images(pipe, labels + prompt, with_area(sizes, 384 * 384))


_PIPELINE = Pipeline(_qwen_tokens, guidance="true_cfg_scale", negative_prompt=" ", pad_multiple=1)
_EDIT = Editing(with_area, count_tokens=_edit_tokens, text_tokens=1400)
_EDIT_PLUS = Editing(with_area, most_images=10, count_tokens=_edit_plus_tokens, text_tokens=210)


class _Layout(Layout):
    """The rotary tables take their length from the embedded text, so the text is cut only at the first block."""

    options, required = "attention_kwargs", (IMAGE, TEXT, "timestep")
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys((IMAGE, *RESIDUALS), 1)
    first_block_inputs: ClassVar[Mapping[str, int]] = {TEXT: 1}
    block_inputs: ClassVar[Mapping[str, int]] = {AT_TIME_ZERO: 1}
    table_outputs: ClassVar[Mapping[str, int]] = {"pos_embed": 0}

    def mask(self, given: Arguments, tokens: int) -> Tensor | None:
        if (mask := given.get(MASK)) is None:
            return None
        check_mask_shape(MASK, mask, given[TEXT].shape[1])
        return torch.nn.functional.pad(mask.bool(), (0, given[IMAGE].shape[1]), value=True)[:, None, None]


class QwenImage(FixedInputFamily):
    class_name = "QwenImageTransformer2DModel"
    signatures = ("transformer_blocks.0.img_mod.1.weight",)
    model_variants = (
        ModelVariant(
            "Qwen-Image-Edit-2511",
            "Qwen-Image or an earlier Edit",
            "zero_cond_t",
            r"(?<!\d)2511(?!\d)",
            marker="__index_timestep_zero__",
        ),
        ModelVariant(
            "Qwen-Image-Layered",
            "a model with plain RoPE",
            "use_layer3d_rope",
            "layered",
            needs="use_additional_t_cond",
        ),
    )
    sensitive_blocks = 2
    modulation_layers = ("*_mod.1",)
    sibling_layers = ("_addition_t_embedding$",)  # Qwen-Image-Layered's
    layout = _Layout()
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"QwenDoubleStreamAttnProcessor2_0": FusedQwenProcessor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {"QwenImagePipeline": _PIPELINE}
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "QwenImageEditPipeline": replace(_PIPELINE, editing=_EDIT, needs_image=True),
        "QwenImageEditPlusPipeline": replace(_PIPELINE, editing=_EDIT_PLUS, needs_image=True),
    }

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        config = shapes_of.streams(shapes, "img_in", "txt_in") | {"out_channels": shapes["proj_out.weight"][0] // 4}
        if "time_text_embed.addition_t_embedding.weight" in shapes:
            config |= {"use_additional_t_cond": True}
        return config

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        inputs = examples.streams(self.settings, size.tokens(self.patch), batch, text_tokens, generator)
        rows, columns = size.grid(self.patch)
        reference = rows // 2 if self.config.get("zero_cond_t") else 0  # so many of the rows
        shapes = [(1, each, columns) for each in (rows - reference, reference) if each]
        inputs |= {ADDITIONAL: torch.tensor([1])} if self.config.get("use_additional_t_cond") else {}
        return inputs | {MASK: examples.text_mask(batch, text_tokens), "img_shapes": [shapes] * batch}

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        rotations = torch.stack([inputs.pop("cos"), inputs.pop("sin")], -1)
        text, image = map(torch.view_as_complex, rotations.split([inputs[name].shape[1] for name in (TEXT, IMAGE)]))
        model.pos_embed.forward = lambda *_, **__: (image, text)
        if ADDITIONAL in inputs:
            inputs[ADDITIONAL] = torch.cat([inputs[ADDITIONAL].long()] * (1 + (AT_TIME_ZERO in inputs)))
        if AT_TIME_ZERO in inputs:  # diffusers makes this from img_shapes.
            index = {AT_TIME_ZERO: inputs.pop(AT_TIME_ZERO).int()}
            for block in model.transformer_blocks:
                block.register_forward_pre_hook(lambda _, args, given: (args, given | index), with_kwargs=True)
        return inputs | {"img_shapes": [[(1, 1, 1)]]}

    @cached_property
    def _pos_embed(self) -> Any:
        return self.model().pos_embed

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        text, mask = arguments[TEXT], arguments.get(MASK)
        if not (shapes := arguments.get("img_shapes")):
            raise InputError("img_shapes is missing. Pass each image's (frames, rows, columns), as the pipeline does.")
        if any(isinstance(sample[0], list | tuple) and len(sample) > 1 for sample in shapes):
            check_takes_references(self.config)
        rotations = self._pos_embed(shapes, max_txt_seq_len=text.shape[1], device=text.device)
        mask = text.new_ones(text.shape[:2]) if mask is None else mask
        inputs = super().graph_inputs({**arguments, "img_shapes": None}) | {MASK: mask.bool()}
        inputs["cos"], inputs["sin"] = from_rotations(rotations)
        if self.config.get("zero_cond_t"):
            inputs[AT_TIME_ZERO] = _reference_tokens(shapes, arguments[IMAGE])
        if self.config.get("use_additional_t_cond") and (choice := inputs.get(ADDITIONAL)) is not None:
            if not ((choice == 0) | (choice == 1)).all():
                raise InputError(f"{ADDITIONAL} is {choice.tolist()}, expected 0 or 1 for each sample.")
            inputs[ADDITIONAL] = choice.bool().expand(len(text)) if choice.numel() == 1 else choice.bool()
        return inputs


def check_takes_references(config: Mapping[str, Any]) -> None:
    """Raises InputError if it is unknown how the model treats reference images. Any other family's config passes."""
    # Qwen-Image-Layered also takes several images, but its shapes tell it from Qwen-Image-Edit-2511.
    if "zero_cond_t" in config.get(UNDECIDED, ()) and not config.get("use_additional_t_cond"):
        raise InputError(
            "Reference images need zero_cond_t, which this bundle's checkpoint does not show. Export it again with "
            '--config and a file that holds {"zero_cond_t": true} for Qwen-Image-Edit-2511 or its fine-tunes, or '
            '{"zero_cond_t": false} for an earlier Edit.'
        )


def _reference_tokens(shapes: Any, image: Tensor) -> Tensor:
    """Each sample's first image is the one being made."""
    if len(shapes) not in (1, len(image)) or not all(isinstance(each[0], list | tuple) for each in shapes):
        raise InputError(f"img_shapes is {shapes}, expected a list of (frames, rows, columns) for each sample.")
    made = torch.tensor([math.prod(each[0]) for each in shapes])
    return (torch.arange(image.shape[1]) >= made[:, None]).expand(len(image), -1)
