"""FLUX.2's stages. Blocks share their modulation, and a single block packs its MLP after Q, K and V."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import JOINT, PER_SAMPLE, stream
from trt_attn.families import tensor_names
from trt_attn.families.attention import Rotary
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.flux2 import Flux2
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec

_MODULATIONS = {
    "temb_mod_img": "double_stream_modulation_img",
    "temb_mod_txt": "double_stream_modulation_txt",
    "temb_mod": "single_stream_modulation",
}


class _ParallelProcessor(shared.ExportProcessor):
    def __call__(self, attn: Any, x: Tensor, mask: Tensor | None, rotary: Rotary) -> Tensor:  # type: ignore[override]
        packed = shared.project(attn, x)
        mlp = attn.mlp_act_fn(packed[..., 3 * attn.inner_dim :])
        return attn.to_out(torch.cat([self.attend(attn, packed, None, mask, rotary), mlp], -1))


def _embed(
    m: Any, image: Tensor, text: Tensor, time: Tensor, img_ids: Tensor, txt_ids: Tensor, guidance: Tensor | None = None
) -> tuple[Tensor, ...]:
    temb = m.time_guidance_embed(*(None if x is None else x.to(image.dtype) * 1000 for x in (time, guidance)))
    modulations = (getattr(m, name)(temb) for name in _MODULATIONS.values())
    tables = shared.joint_tables(m.pos_embed, txt_ids, img_ids)
    return m.context_embedder(text), m.x_embedder(image), temb, *modulations, *tables


def _double(m: Any, text: Tensor, image: Tensor, for_image: Tensor, for_text: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return m.block(image, text, for_image, for_text, (cos, sin))


def _single(m: Any, joint: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return m.block(joint, None, modulation, (cos, sin))


class Exporter(Flux2, FamilyExporter):
    signatures = ("single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight")
    original_names = tensor_names.FLUX2

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, hidden = shapes["transformer_blocks.0.ff.linear_out.weight"]
        return shared.infer_flux(shapes) | {
            "mlp_ratio": hidden / width,
            "timestep_guidance_channels": shapes["time_guidance_embed.timestep_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_guidance_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, width, tables = model.config, model.inner_dim, shared.table_specs(model.config)
        inputs = shared.input_specs(config, dtype) | shared.id_specs(config)
        inputs |= {"guidance": PER_SAMPLE} if config.guidance_embeds else {}
        streams, temb = stream(dtype, width, TEXT, IMAGE), Spec(dtype, ("batch", width))
        for_double = dict.fromkeys(("temb_mod_img", "temb_mod_txt"), Spec(dtype, ("batch", 6 * width)))
        for_single = {"temb_mod": Spec(dtype, ("batch", 3 * width))}
        embedded = {
            TEXT: ("context_embedder", streams[TEXT]),
            IMAGE: ("x_embedder", streams[IMAGE]),
            "temb": ("time_guidance_embed", temb),
            **{name: (_MODULATIONS[name], spec) for name, spec in (for_double | for_single).items()},
            **{name: ("pos_embed", spec) for name, spec in tables.items()},
        }

        embed = StageModule.of(model, [producer for producer, _ in embedded.values()], _embed)
        double = shared.fused_block(model.transformer_blocks, shared.ExportProcessor(options), _double)
        single = shared.fused_block(model.single_transformer_blocks, _ParallelProcessor(options), _single)
        joint = stream(dtype, width, JOINT)
        singles = shared.block_stages(model, "single_transformer_blocks", single, joint, for_single | tables)
        return [
            shared.embeddings(embed, inputs, embedded),
            *shared.block_stages(model, "transformer_blocks", double, streams, for_double | tables),
            *shared.as_one_stream(singles, dtype, width),
            shared.head_stage(self.head(model), model, dtype, temb),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {JOINT: IMAGE} if arguments[TEXT] is None else {TEXT: TEXT, IMAGE: IMAGE}
        return {
            **{ours: arguments[theirs] for ours, theirs in streams.items()},
            **{name: arguments[name] for name in _MODULATIONS if name in arguments},
            **shared.observed_tables(arguments["image_rotary_emb"]),
        }
