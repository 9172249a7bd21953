"""FLUX.3's stages.

diffusers projects a modulation for every token, though all of a stream's are the same. The graph projects one for each.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import Calls, FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import JOINT, PER_SAMPLE
from trt_attn.families import tensor_names
from trt_attn.families.attention import Rotary
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.flux3 import REFERENCE, REFERENCE_IDS, Flux3
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec

# By diffusers' name for each mode, in the order of the joint stream: its values, its ids, its length and its blocks.
_STREAMS = {"txt": TEXT, "image": IMAGE, "image_cond": REFERENCE}
_IDS = {"txt": "txt_ids", "image": "img_ids", "image_cond": REFERENCE_IDS}
_TOKENS = {"txt": "text_tokens", "image": "image_tokens", "image_cond": "reference_tokens"}
_BLOCKS = dict(zip(_STREAMS, Flux3.block_lists, strict=False))
_EMBEDDERS = {"txt": "context_embedder", "image": "x_embedders.image", "image_cond": "x_embedders.image_cond"}
_MODULATIONS = [f"{kind}_stream_modulations.{mode}" for kind in ("early", "single") for mode in _STREAMS]
_CONTENT = "content_states"  # the image, and then the references


class _Processor(shared.ExportProcessor):
    def __call__(self, attn: Any, x: Tensor, mask: Tensor | None, rotary: Rotary) -> Tensor:  # type: ignore[override]
        return attn.to_out[0](self.attend(attn, shared.project(attn, x), None, mask, rotary))


def _embed(
    m: Any,
    image: Tensor,
    text: Tensor,
    reference: Tensor,
    timestep: Tensor,
    txt_ids: Tensor,
    img_ids: Tensor,
    reference_ids: Tensor,
    target_timestep: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def sines(time: Tensor) -> Tensor:
        return m.time_proj(time.to(image.dtype) * 1000).to(image.dtype)

    # The text and the references are at time 0. One call for both times leaves each weight in one product.
    both = m.timestep_embedder(sines(torch.cat([timestep, torch.zeros_like(timestep)]))).unflatten(0, (2, -1))
    if target_timestep is not None:
        both = both + m.target_timestep_embedder(sines(target_timestep))
    temb, at_zero = both[0, :, None], both[1, :, None]
    now, clean = torch.nn.functional.silu(temb), torch.nn.functional.silu(at_zero)
    streams = m.context_embedder(text), m.x_embedders["image"](image), m.x_embedders["image_cond"](reference)
    modulations = (m.get_submodule(path)(now if path.endswith(".image") else clean) for path in _MODULATIONS)
    axes, theta = m.pos_embed.axes_dim, m.pos_embed.theta
    tables = (x for ids in (txt_ids, img_ids, reference_ids) for x in shared.rotary_tables(ids, axes, theta))
    return *streams, temb, *modulations, *tables


def _mode_block(m: Any, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return m.block(x, modulation, (cos, sin))


def _join(_: Any, text: Tensor, image: Tensor, reference: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    """The joint stream, its tables, and which tokens are the text's and the references'."""
    texts, images, references = text.shape[1], image.shape[1], reference.shape[1]
    length = texts + images + references * torch.sym_min(references - 1, 1)
    cos, sin = (torch.cat(tables[first::2])[:length] for first in (0, 1))
    positions = torch.arange(length)[:, None]
    return torch.cat([text, image, reference], 1)[:, :length], cos, sin, positions < texts, positions >= texts + images


def _single(
    m: Any, joint: Tensor, cos: Tensor, sin: Tensor, is_text: Tensor, is_reference: Tensor, *modulations: Tensor
) -> Tensor:
    """diffusers' joint block, without the join and the split in its `forward`."""
    shift, scale, gate = (
        torch.where(is_text, text, torch.where(is_reference, reference, image))
        for text, image, reference in zip(*(each.chunk(3, -1) for each in modulations), strict=True)
    )
    normed = (1 + scale) * m.block.norm(joint) + shift
    return joint + gate * (m.block.attn(normed, image_rotary_emb=(cos, sin)) + m.block.ff(normed))


def _split(_: Any, joint: Tensor, txt_ids: Tensor, img_ids: Tensor) -> Tensor:
    """Only the lengths of the ids are read."""
    return joint[:, txt_ids.shape[0] : txt_ids.shape[0] + img_ids.shape[0]]


class Exporter(Flux3, FamilyExporter):
    signatures = ("early_stream_modulations.image.lin.weight", "early_stream_modulations.image.linear.weight")
    unused_tensors = ("repa_projectors.",)  # for training
    original_names = tensor_names.FLUX3

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        (width, channels), block = shapes["x_embedders.image.weight"], "single_transformer_blocks.0"
        head_dim = shapes[f"{block}.attn.norm_q.weight"][0]
        return {
            "in_channels": channels,
            "cond_in_channels": shapes["x_embedders.image_cond.weight"][1],
            "num_layers": shared.depth(shapes, "txt_mode_blocks"),
            "num_single_layers": shared.depth(shapes, "single_transformer_blocks"),
            "attention_head_dim": head_dim,
            "num_attention_heads": width // head_dim,
            "joint_attention_dim": shapes["context_embedder.weight"][1],
            "timestep_channels": shapes["timestep_embedder.linear_1.weight"][1],
            "mlp_ratio": shapes[f"{block}.ff.linear_out.weight"][1] / width,
            "flow_map": "target_timestep_embedder.linear_1.weight" in shapes,
        }

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, width, processor = model.config, model.inner_dim, _Processor(options)
        ids = {_IDS[mode]: Spec("fp32", (tokens, len(config.axes_dims_rope))) for mode, tokens in _TOKENS.items()}
        reference = Spec(dtype, ("batch", "reference_tokens", config.cond_in_channels))
        inputs = shared.input_specs(config, dtype, **{REFERENCE: reference}) | ids
        inputs |= {"target_timestep": PER_SAMPLE} if config.flow_map else {}

        streams = {_STREAMS[mode]: Spec(dtype, ("batch", tokens, width)) for mode, tokens in _TOKENS.items()}
        modulations = dict.fromkeys(_MODULATIONS, Spec(dtype, ("batch", 1, 3 * width)))
        tables = {
            f"{mode}.{name}": spec
            for mode, tokens in _TOKENS.items()
            for name, spec in shared.table_specs(config, tokens).items()
        }
        temb = Spec(dtype, ("batch", 1, width))
        embedded = {
            **{name: (_EMBEDDERS[mode], streams[name]) for mode, name in _STREAMS.items()},
            "temb": ("timestep_embedder", temb),
            **{path: (path, spec) for path, spec in modulations.items()},
            **{name: ("pos_embed", spec) for name, spec in tables.items()},
        }
        parts = {producer.partition(".")[0] for producer, _ in embedded.values()}
        embed = StageModule.of(model, sorted({*parts, "time_proj", "target_timestep_embedder"}), _embed)
        stages = [shared.embeddings(embed, inputs, embedded)]
        for mode, name in _STREAMS.items():
            own = {key: (modulations | tables)[key] for key in _conditions(mode)}
            traced = shared.fused_block(model.get_submodule(_BLOCKS[mode]), processor, _mode_block)
            stages += shared.block_stages(model, _BLOCKS[mode], traced, {name: streams[name]}, own)

        joint = {JOINT: Spec(dtype, ("batch", "all_tokens", width))}
        by_token = shared.table_specs(config, "all_tokens")
        by_token |= dict.fromkeys(("is_text", "is_reference"), Spec("bool", ("all_tokens", 1)))
        conditions = by_token | {path: spec for path, spec in modulations.items() if path.startswith("single")}
        single = shared.fused_block(model.single_transformer_blocks, processor, _single)
        if singles := shared.block_stages(model, "single_transformer_blocks", single, joint, conditions):
            lengths = {name: ids[name] for name in ("txt_ids", "img_ids")}
            stages += [
                Stage("join_streams", "glue", StageModule(_join), streams | tables, joint | by_token),
                *singles,
                Stage("split_streams", "glue", StageModule(_split), joint | lengths, {IMAGE: streams[IMAGE]}),
            ]
        return [*stages, shared.head_stage(self.head(model), model, dtype, temb)]

    def idle_layers(self, arguments: Mapping[str, Any]) -> list[str]:
        return [] if arguments.get(REFERENCE) is not None else ["*.image_cond", "*.image_cond.*"]

    def embedded(self, calls: Calls) -> dict[str, Tensor]:
        return {path: calls[path][1][:, :1] for path in _MODULATIONS if path in calls}

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        tables = shared.observed_tables(arguments["image_rotary_emb"])
        for mode, blocks in _BLOCKS.items():
            if path.startswith(f"{blocks}."):
                conditions = zip(_conditions(mode), (arguments["temb_mod"][:, :1], *tables.values()), strict=True)
                return {_STREAMS[mode]: arguments[IMAGE], **dict(conditions)}
        return {TEXT: arguments[TEXT], _CONTENT: arguments[IMAGE]} | tables

    def block_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return (TEXT, _CONTENT) if JOINT in names else names

    def to_stage(self, values: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        known, names = dict(values), list(names)
        if JOINT in names:
            known[JOINT] = torch.cat([values[TEXT], values[_CONTENT]], 1)
        if "is_text" in names:
            positions = torch.arange(known[JOINT].shape[1])[:, None] - values[TEXT].shape[1]
            known |= {"is_text": positions < 0, "is_reference": positions >= values[IMAGE].shape[1]}
        return {name: known[name] for name in names}

    def to_block(self, streams: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        if JOINT not in streams:
            return dict(streams)
        return dict(zip((TEXT, _CONTENT), streams[JOINT].tensor_split([arguments[TEXT].shape[1]], 1), strict=True))

    def head_inputs(self, calls: Calls) -> dict[str, Tensor]:
        image, temb = calls["norm_out"][0]
        return {IMAGE: image, "temb": temb[:, :1]}


def _conditions(mode: str) -> tuple[str, str, str]:
    return f"early_stream_modulations.{mode}", f"{mode}.cos", f"{mode}.sin"
