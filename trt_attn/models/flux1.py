"""FLUX.1: dev, schnell, Kontext, Fill and the other users of FluxTransformer2DModel."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.models import examples
from trt_attn.models.attention import FusedAttnProcessor, FusedProcessor
from trt_attn.models.base import HEAD_DIM, IMAGE, ControlNet, Family, Pipeline
from trt_attn.sizes import Size

RESIDUALS = ("controlnet_block_samples", "controlnet_single_block_samples")  # for each list of blocks


class Flux1(Family):
    class_name = "FluxTransformer2DModel"
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "FluxPipeline": Pipeline(
            lambda pipe, prompt: len(pipe.tokenizer_2(prompt).input_ids),  # CLIP is meant to see only the start.
            guided=lambda pipe: pipe.transformer.config.guidance_embeds,
        )
    }
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"FluxAttnProcessor": FusedAttnProcessor}
    resizable_input = "x_embedder.weight"
    takes_controlnet = True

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
        return inputs

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        rest = dict(arguments)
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
        return super().graph_inputs(rest) | residuals
