"""Qwen-Image's stages."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import stream
from trt_attn.formats.manifest import ExportOptions
from trt_attn.models.attention import Rotary
from trt_attn.models.base import IMAGE, TEXT
from trt_attn.models.qwen_image import MASK, QwenImage, cos_and_sin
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


def _embed(m: Any, image: Tensor, text: Tensor, timestep: Tensor) -> tuple[Tensor, ...]:
    return m.txt_in(m.txt_norm(text)), m.img_in(image), m.time_text_embed(timestep.to(image.dtype), image)


def _block(m: Any, text: Tensor, image: Tensor, mask: Tensor, temb: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return m.block(image, text, mask, temb, (cos, sin))


class Exporter(QwenImage, FamilyExporter):
    signatures = ("transformer_blocks.0.img_mod.1.weight",)
    refused_kinds: ClassVar[Mapping[str, str]] = {"__index_timestep_zero__": "a model with zero_cond_t"}
    sensitive_blocks = 2
    modulation_layers = ("*_mod.1",)

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        return shared.infer_streams(shapes, "img_in", "txt_in") | {"out_channels": shapes["proj_out.weight"][0] // 4}

    def stages(self, options: ExportOptions) -> list[Stage]:
        for key in ("zero_cond_t", "use_additional_t_cond"):
            if self.config.get(key):
                raise InputError(f"config.json sets {key}, which the graph has no input for. Use a model without it.")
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
        embed = StageModule.of(model, ("img_in", "txt_norm", "txt_in", "time_text_embed"), _embed)
        traced = shared.fused_block(model.transformer_blocks, _Processor(options), _block)
        return [
            shared.embeddings(embed, inputs, embedded),
            *shared.block_stages(model, "transformer_blocks", traced, streams, conditions),
            shared.head_stage(self.head(model), model, dtype, temb),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {name: arguments[name] for name in (TEXT, IMAGE, MASK, "temb")}
        return streams | cos_and_sin(arguments["image_rotary_emb"])
