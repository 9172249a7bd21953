"""Chroma's stages. The first makes every block's modulation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, Sdpa, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import JOINT, stream
from trt_attn.families import tensor_names
from trt_attn.families.attention import Rotary
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.chroma import HIDE, MASK, Chroma
from trt_attn.formats.manifest import ExportOptions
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


class _Padding(NamedTuple):
    is_real: Tensor  # [batch, tokens]
    hide: Tensor  # [batch]
    text_tokens: int

    def key_bias(self, dtype: torch.dtype) -> Tensor:
        """What a real query adds to its scores. One less for the padding is the same as one more for the rest."""
        penalty = torch.where(self.hide, -math.inf, -1.0)[:, None]
        return torch.where(self.is_real, 0.0, penalty).to(dtype)[:, None, None]


class _Processor(shared.ExportProcessor):
    """Attention with the mask's outer product, without forming it."""

    def __call__(  # type: ignore[override]
        self, attn: Any, image: Tensor, text: Tensor | None, mask: None, rotary: Rotary, padding: _Padding
    ) -> Any:
        return super().__call__(attn, image, text, padding, rotary)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: _Padding) -> Tensor:
        """A padded query's row of the product is all zeros, which hide every key or none."""
        is_real, text = mask.is_real[:, :, None, None], mask.text_tokens
        out = torch.where(is_real, super().attention(q, k, v, mask.key_bias(q.dtype)), 0)
        unmasked = super().attention(q[:, :text], k, v, None)
        of_text = torch.where(is_real[:, :text] | mask.hide[:, None, None, None], out[:, :text], unmasked)
        return torch.cat([of_text, out[:, text:]], 1)


def _double(
    m: Any,
    text: Tensor,
    image: Tensor,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
    hide: Tensor,
    txt_ids: Tensor,
    temb: Tensor,
) -> Any:
    return m.block(image, text, temb, (cos, sin), None, {"padding": _Padding(mask, hide, txt_ids.shape[0])})


def _single(
    m: Any, joint: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, hide: Tensor, txt_ids: Tensor, temb: Tensor
) -> Tensor:
    """Only the length of `txt_ids` is read."""
    return m.block(joint, temb, (cos, sin), None, {"padding": _Padding(mask, hide, txt_ids.shape[0])})


class Exporter(Chroma, FamilyExporter):
    signatures = (f"{_APPROXIMATOR}.in_proj.weight",)
    original_names = tensor_names.CHROMA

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
        padding = {MASK: Spec("bool", ("batch", "tokens")), HIDE: Spec("bool", ("batch",))}
        streams, ids = stream(dtype, width, TEXT, IMAGE), shared.id_specs(config)
        conditions = tables | padding | {"txt_ids": ids["txt_ids"]}
        modulations: dict[str, Spec] = {}

        def blocks(name: str, function: Any, streams: dict[str, Spec], rows: int) -> list[Stage]:
            traced = shared.fused_block(getattr(model, name), _Processor(options), function)
            stages = shared.block_stages(model, name, traced, streams, conditions)
            own = {f"{stage.path}.temb": Spec(dtype, ("batch", rows, width)) for stage in stages}
            modulations.update(own)
            return [replace(each, inputs=each.inputs | {key: own[key]}) for each, key in zip(stages, own, strict=True)]

        doubles = blocks("transformer_blocks", _double, streams, 12)
        singles = blocks("single_transformer_blocks", _single, stream(dtype, width, JOINT), 3)
        modulations["temb"] = Spec(dtype, ("batch", 2, width))
        inputs = shared.input_specs(config, dtype) | ids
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
        return streams | shared.observed_tables(arguments["image_rotary_emb"]) | {f"{path}.temb": arguments["temb"]}

    def attention_calls(self, calls: Sequence[Sdpa], inputs: Mapping[str, Tensor]) -> Sequence[Sdpa]:
        if self.only_adds_mask:
            return calls
        (call,), padding = calls, _Padding(inputs[MASK], inputs[HIDE], len(inputs["txt_ids"]))
        of_text = {"query": call["query"][:, :, : padding.text_tokens], "attn_mask": None}
        return call | {"attn_mask": padding.key_bias(call["query"].dtype)}, call | of_text
