"""FLUX.1: dev, schnell, Kontext, Fill and the other users of FluxTransformer2DModel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families import examples
from trt_attn.families.attention import FusedAttnProcessor, FusedProcessor
from trt_attn.families.base import HEAD_DIM, IMAGE, Bounds, ControlNet, Family, Pipeline
from trt_attn.families.editing import Editing
from trt_attn.families.ip_adapter import EMBEDS, SCALE
from trt_attn.sizes import Size

RESIDUALS = ("controlnet_block_samples", "controlnet_single_block_samples")  # for each list of blocks
_OPTIONS = "joint_attention_kwargs"
_PIPELINE = Pipeline(
    lambda pipe, prompt: len(pipe.tokenizer_2(prompt).input_ids),  # CLIP is meant to see only the start.
    guided=lambda pipe: pipe.transformer.config.guidance_embeds,
    step_distilled=lambda pipe, config: not config.get("guidance_embeds"),  # Only schnell has no guidance embedder.
)


def _kontext_references(sizes: Sequence[Size]) -> list[Size]:
    """The size that it was trained on with the nearest shape."""
    from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS as TRAINED

    aspect = (sizes[0].width // 16) / (sizes[0].height // 16)
    return [Size(*min(sorted(TRAINED), key=lambda size: abs(aspect - size[0] / size[1])))]


class Flux1(Family):
    class_name = "FluxTransformer2DModel"
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "FluxPipeline": _PIPELINE,
        "FluxKontextPipeline": replace(_PIPELINE, editing=Editing(_kontext_references)),
    }
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "FluxFillPipeline": replace(_PIPELINE, editing=Editing(references=None), needs_image=True)
    }
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"FluxAttnProcessor": FusedAttnProcessor}
    resizable_input = "x_embedder.weight"
    takes_controlnet = True
    takes_ip_adapter = True

    def __init__(self, config: Mapping[str, Any], controlnet: str | None = None) -> None:
        super().__init__(config, controlnet)
        self.example_lengths = {f"ip_images_{index}": 1 for index in range(len(self.ip_adapters))}

    @property
    def other_bounds(self) -> dict[str, Bounds]:
        return dict.fromkeys(self.example_lengths, (1, 1, 4))

    def fused_ops(self, attention: nn.Module) -> list[str]:
        return super().fused_ops(attention) + ["FlashAttention"] * len(getattr(attention.processor, "to_k_ip", ()))

    def residual_inputs(self, which: int, blocks: int) -> list[str]:
        """The ControlNet input that diffusers adds after each block of `block_lists[which]`."""
        if not self.controlnet or not (count := self.controlnet[which]):
            return []
        if count > blocks:
            raise InputError(f"--controlnet gives {count} residuals for {blocks} {self.block_lists[which]}. Use fewer.")
        repeat, interval = self.controlnet.repeat and which == 0, -(-blocks // count)
        return [f"{RESIDUALS[which]}_{index % count if repeat else index // interval}" for index in range(blocks)]

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        model, tokens = self.model(), size.tokens(self.patch)
        config = model.config
        inputs = examples.streams(config, tokens, batch, text_tokens, generator)
        inputs["pooled_projections"] = torch.randn(batch, config.pooled_projection_dim, generator=generator)
        inputs |= examples.ids(config, size, self.patch, text_tokens)
        if config.guidance_embeds:
            inputs["guidance"] = torch.full((batch,), 4.0)
        if self.controlnet:
            inputs["controlnet_blocks_repeat"] = self.controlnet.repeat
            for name, count in zip(RESIDUALS, self.controlnet, strict=False):
                inputs[name] = list(torch.randn(count, batch, tokens, model.inner_dim, generator=generator)) or None
        if self.ip_adapters:
            sizes = zip(self.example_lengths.values(), (each["embed_dim"] for each in self.ip_adapters), strict=True)
            inputs[_OPTIONS] = {EMBEDS: [torch.randn(batch, *each, generator=generator) for each in sizes]}
        return inputs

    def normalize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if self.ip_adapters and (arguments.get(_OPTIONS) or {}).get(EMBEDS) is None:
            raise InputError(f"{EMBEDS} is missing, and diffusers cannot run a model with an IP-Adapter without it.")
        return dict(arguments)

    def _ip_adapter_inputs(self, embeds: Any, image: Tensor) -> dict[str, Tensor]:
        """The scales are all 1, or 0 for a call without embeddings."""
        if not self.ip_adapters:
            if embeds is None:
                return {}
            raise InputError(f"The graph cannot honour {_OPTIONS}[{EMBEDS!r}]. Export it with --ip-adapter FILE.")
        scale = torch.full((self.setting("num_layers"), len(self.ip_adapters)), float(embeds is not None))
        if embeds is None:
            embeds = [image.new_zeros(len(image), 1, each["embed_dim"]) for each in self.ip_adapters]
        elif isinstance(embeds, Tensor):  # diffusers' older form
            embeds = [embeds[:, None]]
        if len(embeds) != len(self.ip_adapters) or not all(isinstance(x, Tensor) for x in embeds):
            raise InputError(f"{EMBEDS} must hold a tensor for each of the {len(self.ip_adapters)} IP-Adapters.")
        return {f"{EMBEDS}_{index}": x.to(image.dtype) for index, x in enumerate(embeds)} | {SCALE: scale}

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        rest = {**arguments, _OPTIONS: dict(arguments.get(_OPTIONS) or {})}
        adapters = self._ip_adapter_inputs(rest[_OPTIONS].pop(EMBEDS, None), arguments[IMAGE])
        double, single = (list(rest.pop(name, None) or ()) for name in RESIDUALS)
        repeat = bool(rest.pop("controlnet_blocks_repeat", False))
        ours, image = self.controlnet or ControlNet(0, 0, False), arguments[IMAGE]
        if not double and not single:  # Zeros switch the graph's residuals off.
            width = self.config.get("num_attention_heads", 24) * self.config.get("attention_head_dim", HEAD_DIM)
            zeros = image.new_zeros(()).expand(*image.shape[:2], width)
            double, single = [zeros] * ours.double, [zeros] * ours.single
        elif (len(double), len(single)) != ours[:2] or (double and repeat != ours.repeat):
            option = f"--controlnet {len(double)},{len(single)}{',repeat' * repeat}"
            has = f"--controlnet {ours.double},{ours.single}{',repeat' * ours.repeat}" if self.controlnet else "none"
            raise InputError(f"These ControlNet residuals need an export with {option}, but the bundle has {has}.")
        lists = zip(RESIDUALS, (double, single), strict=True)
        residuals = {f"{name}_{index}": x for name, samples in lists for index, x in enumerate(samples)}
        return super().graph_inputs(rest) | residuals | adapters
