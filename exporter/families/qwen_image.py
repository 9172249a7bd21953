"""Qwen-Image's stages."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, ModelVariant, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import stream
from trt_attn.families.attention import Rotary
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.qwen_image import ADDITIONAL, AT_TIME_ZERO, MASK, QwenImage, cos_and_sin
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec


class _Processor(shared.ExportProcessor):
    def __call__(  # type: ignore[override]
        self,
        attn: Any,
        image: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor,
        attention_mask: None,
        image_rotary_emb: Rotary,
    ) -> Any:
        mask = torch.cat([encoder_hidden_states_mask, image.new_ones(image.shape[:2], dtype=torch.bool)], 1)
        return super().__call__(attn, image, encoder_hidden_states, mask[:, None, None], image_rotary_emb)


def _embed(m: Any, image: Tensor, text: Tensor, timestep: Tensor, choice: Tensor | None = None) -> tuple[Tensor, ...]:
    times = [timestep.to(image.dtype), *([torch.zeros_like(timestep, dtype=image.dtype)] if m.zero_cond_t else [])]
    choices = None if choice is None else torch.cat([choice.long()] * len(times))
    tembs = m.time_text_embed(torch.cat(times), image, choices).unflatten(0, (len(times), -1))
    return m.txt_in(m.txt_norm(text)), m.img_in(image), *(tembs[index] for index in range(len(times)))


def _block(m: Any, text: Tensor, image: Tensor, mask: Tensor, temb: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return m.block(image, text, mask, temb, (cos, sin))


def _edit_block(
    m: Any,
    text: Tensor,
    image: Tensor,
    mask: Tensor,
    temb: Tensor,
    cos: Tensor,
    sin: Tensor,
    zero_temb: Tensor,
    at_zero: Tensor,
) -> Any:
    return m.block(image, text, mask, torch.cat([temb, zero_temb]), (cos, sin), modulate_index=at_zero.int())


class Exporter(QwenImage, FamilyExporter):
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

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        config = shared.infer_streams(shapes, "img_in", "txt_in") | {"out_channels": shapes["proj_out.weight"][0] // 4}
        if "time_text_embed.addition_t_embedding.weight" in shapes:
            config |= {"use_additional_t_cond": True}
        return config

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config = model.config
        inputs = shared.input_specs(config, dtype)
        streams, temb = stream(dtype, model.inner_dim, TEXT, IMAGE), Spec(dtype, ("batch", model.inner_dim))
        embedded = {
            TEXT: ("txt_in", streams[TEXT]),
            IMAGE: ("img_in", streams[IMAGE]),
            "temb": ("time_text_embed", temb),
        }
        conditions = {MASK: Spec("bool", ("batch", "text_tokens")), "temb": temb} | shared.table_specs(config)
        if config.use_additional_t_cond:
            inputs[ADDITIONAL] = Spec("bool", ("batch",))
        if config.zero_cond_t:
            embedded["zero_temb"] = ("time_text_embed", temb)
            conditions |= {"zero_temb": temb, AT_TIME_ZERO: Spec("bool", ("batch", "image_tokens"))}
        embed = StageModule.of(model, ("img_in", "txt_norm", "txt_in", "time_text_embed", "zero_cond_t"), _embed)
        if config.zero_cond_t and (first := next(iter(model.transformer_blocks), None)):
            first.zero_cond_t = False  # It would chunk the batch for the text, which the ONNX optimiser fails on.
            first.txt_mod.register_forward_pre_hook(lambda _, given: given[0][: given[0].shape[0] // 2])
        block = _edit_block if config.zero_cond_t else _block
        traced = shared.fused_block(model.transformer_blocks, _Processor(options), block)
        return [
            shared.embeddings(embed, inputs, embedded),
            *shared.block_stages(model, "transformer_blocks", traced, streams, conditions),
            shared.head_stage(self.head(model), model, dtype, temb),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {name: arguments[name] for name in (TEXT, IMAGE, MASK, "temb")}
        if self.config.get("zero_cond_t"):
            streams["temb"], streams["zero_temb"] = arguments["temb"].chunk(2)
        return streams | cos_and_sin(arguments["image_rotary_emb"])
