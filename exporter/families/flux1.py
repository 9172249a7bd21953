"""FLUX.1's stages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import Calls, FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import JOINT, PER_SAMPLE, stream
from trt_attn.families import tensor_names
from trt_attn.families.attention import Rotary
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.flux1 import Flux1
from trt_attn.families.ip_adapter import EMBEDS, SCALE
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec


class _IpAdapterProcessor(shared.ExportProcessor, nn.Module):
    """The image's queries, before RoPE, also attend to each adapter's tokens."""

    def __init__(self, options: ExportOptions, original: Any) -> None:
        nn.Module.__init__(self)
        super().__init__(options)
        self.to_k_ip, self.to_v_ip = original.to_k_ip, original.to_v_ip

    def __call__(  # type: ignore[override]
        self,
        attn: Any,
        image: Tensor,
        text: Tensor,
        mask: None,
        rotary: Rotary,
        ip_hidden_states: Sequence[Tensor],
        scales: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        qkv = shared.project(attn, image)
        out = self.attend(attn, qkv, shared.project(attn, text, "txt_qkv"), mask, rotary)
        text_out, image_out = out.split([text.shape[1], image.shape[1]], 1)
        query, added = attn.norm_q(qkv[..., : attn.inner_dim].unflatten(2, (attn.heads, -1))).flatten(2), []
        for index, tokens in enumerate(ip_hidden_states):
            key, value = (layers[index](tokens).flatten(1, 2) for layers in (self.to_k_ip, self.to_v_ip))
            added.append((scales[index] * self.cross(attn, query, key, value).float()).to(image.dtype))
        return attn.to_out[0](image_out), attn.to_add_out(text_out), sum(added[1:], added[0])


def _embed(
    m: Any,
    image: Tensor,
    text: Tensor,
    pooled: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    *more: Tensor,
) -> tuple[Tensor, ...]:
    times = [time.to(image.dtype) * 1000 for time in (timestep, *more)]
    tables = shared.joint_tables(m.pos_embed, txt_ids, img_ids)
    return m.context_embedder(text), m.x_embedder(image), m.time_text_embed(*times, pooled), *tables


def _embed_with_adapters(m: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The last inputs are the scales, and each adapter's image embeddings."""
    count = m.encoder_hid_proj.num_ip_adapters
    *usual, scales = inputs[:-count]
    return *_embed(m, *usual), *m.encoder_hid_proj(list(inputs[-count:])), *scales.unbind()


def _double_with_adapters(
    m: Any, text: Tensor, image: Tensor, temb: Tensor, cos: Tensor, sin: Tensor, *more: Tensor
) -> Any:
    return m.block(image, text, temb, (cos, sin), {"ip_hidden_states": more[:-1], "scales": more[-1]})


def _double(m: Any, text: Tensor, image: Tensor, temb: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return m.block(image, text, temb, (cos, sin))


def _single(m: Any, joint: Tensor, temb: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """diffusers' single block, without the join that starts its `forward` and the split that ends it."""
    block = m.block
    normed, gate = block.norm(joint, emb=temb)
    mlp = block.act_mlp(block.proj_mlp(normed))
    attended = block.attn(hidden_states=normed, image_rotary_emb=(cos, sin))
    joint = joint + gate.unsqueeze(1) * block.proj_out(torch.cat([attended, mlp], 2))
    return joint.clip(-65504, 65504) if joint.dtype == torch.float16 else joint


def _add_to_image_tokens(_: Any, text: Tensor, joint: Tensor, residual: Tensor) -> Tensor:
    """Only the length of `text` is read."""
    return torch.cat([joint[:, : text.shape[1]], joint[:, text.shape[1] :] + residual], 1)


class Exporter(Flux1, FamilyExporter):
    signatures = ("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight")
    modulation_layers = ("*.norm*.linear", "*.to_?_ip.*")
    original_names = tensor_names.FLUX1

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        return shared.infer_flux(shapes) | {
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, tables = model.config, shared.table_specs(model.config)
        pooled = Spec(dtype, ("batch", config.pooled_projection_dim))
        inputs = shared.input_specs(config, dtype, pooled_projections=pooled) | shared.id_specs(config)
        inputs |= {"guidance": PER_SAMPLE} if config.guidance_embeds else {}
        streams, temb = stream(dtype, model.inner_dim, TEXT, IMAGE), Spec(dtype, ("batch", model.inner_dim))
        embedded = {
            TEXT: ("context_embedder", streams[TEXT]),
            IMAGE: ("x_embedder", streams[IMAGE]),
            "temb": ("time_text_embed", temb),
        } | {name: ("pos_embed", spec) for name, spec in tables.items()}

        parts = ("x_embedder", "context_embedder", "time_text_embed", "pos_embed")
        embed, processor = StageModule.of(model, parts, _embed), shared.ExportProcessor(options)
        conditions, joint = {"temb": temb} | tables, stream(dtype, model.inner_dim, JOINT)
        image, text = {IMAGE: streams[IMAGE]}, {TEXT: streams[TEXT]}
        add_double, add_single = StageModule(lambda _, x, residual: x + residual), StageModule(_add_to_image_tokens)

        def blocks(name: str, processor: object, function: Any, state: dict[str, Spec]) -> list[Stage]:
            traced = shared.fused_block(getattr(model, name), processor, function)
            return shared.block_stages(model, name, traced, state, conditions)

        def with_residuals(which: int, stages: list[Stage]) -> Iterable[tuple[Stage, str | None]]:
            """Each block of a list, with the name of the ControlNet residual that follows it."""
            return zip_longest(stages, self.residual_inputs(which, len(stages)))

        if self.ip_adapters:
            own = _IpAdapterProcessor(options, model.transformer_blocks[0].attn.processor)
            first = blocks("transformer_blocks", own, _double_with_adapters, streams)
            given, tokens = self._adapter_specs(dtype)
            scale = Spec("fp32", (len(self.ip_adapters),))
            scales = {f"{block.path}.{SCALE}": scale for block in first}
            first = [replace(each, inputs=each.inputs | tokens | {f"{each.path}.{SCALE}": scale}) for each in first]
            inputs, embed = inputs | given, StageModule.of(model, (*parts, "encoder_hid_proj"), _embed_with_adapters)
            embedded |= {name: ("encoder_hid_proj", spec) for name, spec in (tokens | scales).items()}
        else:
            first = blocks("transformer_blocks", processor, _double, streams)
        doubles, singles = [], []
        for block, residual in with_residuals(0, first):
            doubles.append(block)
            if residual:
                terms = image | {residual: streams[IMAGE]}
                doubles.append(Stage(f"{block.path}.controlnet", "glue", add_double, terms, image))
        for block, residual in with_residuals(1, blocks("single_transformer_blocks", processor, _single, joint)):
            singles.append(block)
            if residual:
                terms = text | joint | {residual: streams[IMAGE]}
                singles.append(Stage(f"{block.path}.controlnet", "glue", add_single, terms, joint))
        return [
            shared.embeddings(embed, inputs, embedded),
            *doubles,
            *shared.as_one_stream(singles, dtype, model.inner_dim),
            shared.head_stage(self.head(model), model, dtype, temb),
        ]

    def _adapter_specs(self, dtype: str) -> tuple[dict[str, Spec], dict[str, Spec]]:
        """The graph's inputs for the IP-Adapters, and the tokens that it makes of their images."""
        inputs, tokens = {SCALE: Spec("fp32", (self.setting("num_layers"), len(self.ip_adapters)))}, {}
        for index, (adapter, images) in enumerate(zip(self.ip_adapters, self.other_bounds, strict=True)):
            inputs[f"{EMBEDS}_{index}"] = Spec(dtype, ("batch", images, adapter["embed_dim"]))
            shape = ("batch", images, adapter["tokens"], self.setting("joint_attention_dim"))
            tokens[f"ip_hidden_states_{index}"] = Spec(dtype, shape)
        return inputs, tokens

    def embedded(self, calls: Calls) -> dict[str, Tensor]:
        """PyTorch's side has every adapter at the scale 1."""
        if not self.ip_adapters:
            return {}
        paths = (f"transformer_blocks.{index}.{SCALE}" for index in range(self.setting("num_layers")))
        tokens = {f"ip_hidden_states_{index}": x for index, x in enumerate(calls["encoder_hid_proj"][1])}
        return tokens | dict.fromkeys(paths, torch.ones(len(self.ip_adapters)))

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {name: arguments[name] for name in (TEXT, IMAGE, "temb")}
        return streams | shared.observed_tables(arguments["image_rotary_emb"])

    def to_stage(self, values: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        return {name: torch.cat([values[TEXT], values[IMAGE]], 1) if name == JOINT else values[name] for name in names}

    def to_block(self, streams: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        if JOINT not in streams:  # a double block, or any block of a bundle from version 0.1.0
            return dict(streams)
        return dict(zip((TEXT, IMAGE), streams[JOINT].tensor_split([arguments[TEXT].shape[1]], 1), strict=True))

    def block_outputs(self, names: Sequence[str]) -> Sequence[str]:
        return TEXT, IMAGE
