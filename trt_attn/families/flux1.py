"""FLUX.1: dev, schnell, Kontext, Fill and the other users of FluxTransformer2DModel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import examples, ip_adapter, shapes_of
from trt_attn.families.attention import FusedAttnProcessor, FusedProcessor
from trt_attn.families.base import IMAGE, Bounds, ControlNet, Pipeline, Shapes
from trt_attn.families.bfl_names import BFL, GUIDANCE_LAYERS, mlp
from trt_attn.families.editing import Editing
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.ip_adapter import EMBEDS, OPTIONS, SCALE
from trt_attn.families.layout import RESIDUALS
from trt_attn.sizes import Size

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


class Flux1(FixedInputFamily):
    class_name = "FluxTransformer2DModel"
    signatures = ("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight")
    modulation_layers = ("*.norm*.linear", "*.to_?_ip.*")
    original_names = (
        BFL
        | mlp("time_in", "time_text_embed.timestep_embedder")
        | mlp("vector_in", "time_text_embed.text_embedder")
        | mlp("guidance_in", "time_text_embed.guidance_embedder")
    )
    sibling_layers = (*GUIDANCE_LAYERS, "^distilled_guidance_layer_")  # The last is Chroma's.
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

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        return shapes_of.flux(shapes) | {
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def check_exportable(self) -> None:
        super().check_exportable()
        blocks = {
            "transformer_blocks": self.settings.num_layers,
            "single_transformer_blocks": self.settings.num_single_layers,
        }
        for residuals, (name, count) in zip(self.controlnet or (), blocks.items(), strict=False):
            if residuals > count:
                raise InputError(f"--controlnet gives {residuals} residuals for {count} {name}. Use fewer.")

    @property
    def _width(self) -> int:
        return int(self.settings.num_attention_heads * self.settings.attention_head_dim)

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, tokens = self.settings, size.tokens(self.patch)
        inputs = examples.streams(config, tokens, batch, text_tokens, generator)
        inputs["pooled_projections"] = torch.randn(batch, config.pooled_projection_dim, generator=generator)
        inputs |= examples.ids(config, size, self.patch, text_tokens)
        if config.guidance_embeds:
            inputs["guidance"] = torch.full((batch,), 4.0)
        if self.controlnet:
            inputs["controlnet_blocks_repeat"] = self.controlnet.repeat
            for name, count in zip(RESIDUALS, self.controlnet, strict=False):
                inputs[name] = list(torch.randn(count, batch, tokens, self._width, generator=generator)) or None
        if self.ip_adapters:
            sizes = zip(self.example_lengths.values(), (each["embed_dim"] for each in self.ip_adapters), strict=True)
            inputs[OPTIONS] = {EMBEDS: [torch.randn(batch, *each, generator=generator) for each in sizes]}
        return inputs

    def normalize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if self.ip_adapters and (arguments.get(OPTIONS) or {}).get(EMBEDS) is None:
            raise InputError(f"{EMBEDS} is missing, and diffusers cannot run a model with an IP-Adapter without it.")
        return dict(arguments)

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        def listed(name: str, count: int) -> list[Tensor] | None:
            return [inputs.pop(f"{name}_{index}") for index in range(count)] or None

        others: dict[str, Any] = {}
        if self.controlnet:
            others = dict(zip(RESIDUALS, map(listed, RESIDUALS, self.controlnet), strict=True))
            others["controlnet_blocks_repeat"] = self.controlnet.repeat
        if self.ip_adapters:
            ip_adapter.pass_scales(model, inputs.pop(SCALE))
            others[OPTIONS] = {EMBEDS: listed(EMBEDS, len(self.ip_adapters))}
        return inputs | others

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        rest = {**arguments, OPTIONS: dict(arguments.get(OPTIONS) or {})}
        embeds, adapters = rest[OPTIONS].pop(EMBEDS, None), {}
        if self.ip_adapters:
            adapters = ip_adapter.graph_inputs(self.ip_adapters, self.settings.num_layers, embeds, arguments[IMAGE])
        elif embeds is not None:
            raise InputError(f"The graph cannot honour {OPTIONS}[{EMBEDS!r}]. Export it with --ip-adapter FILE.")
        double, single = (list(rest.pop(name, None) or ()) for name in RESIDUALS)
        repeat = bool(rest.pop("controlnet_blocks_repeat", False))
        ours, image = self.controlnet or ControlNet(0, 0, False), arguments[IMAGE]
        if not double and not single:  # Zeros switch the graph's residuals off.
            zeros = image.new_zeros(()).expand(*image.shape[:2], self._width)
            double, single = [zeros] * ours.double, [zeros] * ours.single
        elif (len(double), len(single)) != ours[:2] or (double and repeat != ours.repeat):
            option = f"--controlnet {len(double)},{len(single)}{',repeat' * repeat}"
            has = f"--controlnet {ours.double},{ours.single}{',repeat' * ours.repeat}" if self.controlnet else "none"
            raise InputError(f"These ControlNet residuals need an export with {option}, but the bundle has {has}.")
        lists = zip(RESIDUALS, (double, single), strict=True)
        residuals = {f"{name}_{index}": x for name, samples in lists for index, x in enumerate(samples)}
        return super().graph_inputs(rest) | residuals | adapters
