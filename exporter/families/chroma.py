"""Chroma's stages. The first makes every block's modulation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.flux1 import BFL_NAMES, mlp_names
from trt_attn.exporter.families.shared import JOINT, stream
from trt_attn.formats.manifest import ExportOptions
from trt_attn.models.base import IMAGE, TEXT
from trt_attn.models.chroma import MASK, Chroma
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec

_APPROXIMATOR = "distilled_guidance_layer"


def _embed(
    doubles: int, singles: int, m: Any, image: Tensor, text: Tensor, time: Tensor, img_ids: Tensor, txt_ids: Tensor
) -> tuple[Tensor, ...]:
    # This follows time_text_embed, whose own forward fixes the batch size when it is traced.
    embed, time = m.time_text_embed, time.to(image.dtype) * 1000
    times = torch.cat([embed.time_proj(time), embed.guidance_proj(torch.zeros_like(time))], 1).to(image.dtype)
    rows = embed.mod_proj.to(image.dtype).expand(time.shape[0], -1, -1)
    vectors = m.distilled_guidance_layer(torch.cat([times[:, None].expand(-1, rows.shape[1], -1), rows], -1))

    *parts, last = vectors.split([3] * singles + [6] * 2 * doubles + [2], 1)
    pairs = zip(parts[singles : singles + doubles], parts[singles + doubles :], strict=True)
    modulations = [*(torch.cat(pair, 1) for pair in pairs), *parts[:singles], last]
    tables = shared.joint_tables(m.pos_embed, txt_ids, img_ids)
    return m.context_embedder(text), m.x_embedder(image), *modulations, *tables


def _double(m: Any, text: Tensor, image: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, temb: Tensor) -> Any:
    return m.block(image, text, temb, (cos, sin), mask)


def _single(m: Any, joint: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, temb: Tensor) -> Tensor:
    return m.block(joint, temb, (cos, sin), mask)


class Exporter(Chroma, FamilyExporter):
    signatures = (f"{_APPROXIMATOR}.in_proj.weight",)
    original_names = BFL_NAMES | mlp_names(f"{_APPROXIMATOR}.layers.#", f"{_APPROXIMATOR}.layers.#")

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        hidden, channels = shapes[f"{_APPROXIMATOR}.in_proj.weight"]
        return shared.infer_flux(shapes) | {
            "approximator_num_channels": channels,
            "approximator_hidden_dim": hidden,
            "approximator_layers": shared.depth(shapes, f"{_APPROXIMATOR}.layers"),
        }

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, width, tables = model.config, model.inner_dim, shared.table_specs(model.config)
        streams, conditions = stream(dtype, width, TEXT, IMAGE), tables | {MASK: Spec(dtype, ("batch", "tokens"))}
        modulations: dict[str, Spec] = {}

        def blocks(name: str, function: Any, streams: dict[str, Spec], rows: int) -> list[Stage]:
            traced = shared.fused_block(getattr(model, name), shared.ExportProcessor(options), function)
            stages = shared.block_stages(model, name, traced, streams, conditions)
            own = {f"{stage.path}.temb": Spec(dtype, ("batch", rows, width)) for stage in stages}
            modulations.update(own)
            return [replace(each, inputs=each.inputs | {key: own[key]}) for each, key in zip(stages, own, strict=True)]

        doubles = blocks("transformer_blocks", _double, streams, 12)
        singles = blocks("single_transformer_blocks", _single, stream(dtype, width, JOINT), 3)
        modulations["temb"] = Spec(dtype, ("batch", 2, width))
        inputs = shared.input_specs(config, dtype) | shared.id_specs(config)
        embedded = {
            TEXT: ("context_embedder", streams[TEXT]),
            IMAGE: ("x_embedder", streams[IMAGE]),
            **{name: (_APPROXIMATOR, spec) for name, spec in modulations.items()},
            **{name: ("pos_embed", spec) for name, spec in tables.items()},
        }
        parts = ("x_embedder", "context_embedder", "time_text_embed", _APPROXIMATOR, "pos_embed")
        return [
            shared.embeddings(
                StageModule.of(model, parts, partial(_embed, len(doubles), len(singles))), inputs, embedded
            ),
            *doubles,
            *shared.as_one_stream(singles, dtype, width),
            shared.head_stage(self.head(model), model, dtype, modulations["temb"]),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {name: arguments[name] for name in (TEXT, IMAGE)} if TEXT in arguments else {JOINT: arguments[IMAGE]}
        conditions = {MASK: arguments[MASK], f"{path}.temb": arguments["temb"]}
        return streams | shared.observed_tables(arguments["image_rotary_emb"]) | conditions
