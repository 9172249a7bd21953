"""FLUX.2 dev and klein."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from trt_attn.families import examples, shapes_of
from trt_attn.families.attention import FusedAttnProcessor, FusedParallelSelfAttnProcessor, FusedProcessor
from trt_attn.families.base import Pipeline, Ranges, Shapes
from trt_attn.families.bfl_names import BFL, GUIDANCE_LAYERS, IN_DOUBLE, IN_SINGLE, mlp
from trt_attn.families.editing import Editing, cropped_to_megapixel
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.naming import names
from trt_attn.sizes import Size

_DEV_HEADS = 48
_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_EDITING = Editing(cropped_to_megapixel, most_images=10, shortest_side=64)


def _flux2_tokens(pipe: Any, prompt: str) -> int:
    from diffusers.pipelines.flux2.pipeline_flux2 import format_input

    chat = format_input([prompt], pipe.system_message)
    return len(pipe.tokenizer.apply_chat_template(chat, tokenize=True, return_dict=True)["input_ids"][0])


def _klein_tokens(pipe: Any, prompt: str) -> int:
    chat = [{"role": "user", "content": prompt}]
    text = pipe.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    return len(pipe.tokenizer(text).input_ids)


class Flux2(FixedInputFamily):
    class_name = "Flux2Transformer2DModel"
    signatures = ("single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight")
    original_names = (
        BFL
        | mlp("time_in", "time_guidance_embed.timestep_embedder")
        | mlp("guidance_in", "time_guidance_embed.guidance_embedder")
        | names({f"{name}.lin": f"{name}.linear" for name in _MODULATIONS})
        | names({"img_mlp.0": "ff.linear_in", "txt_mlp.0": "ff_context.linear_in"}, *IN_DOUBLE)
        | names({"img_mlp.2": "ff.linear_out", "txt_mlp.2": "ff_context.linear_out"}, *IN_DOUBLE)
        | names({"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}, *IN_SINGLE)
    )
    sibling_layers = GUIDANCE_LAYERS
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "Flux2Pipeline": Pipeline(_flux2_tokens, editing=_EDITING),
        "Flux2KleinPipeline": Pipeline(
            _klein_tokens,
            guided=lambda pipe: not pipe.config.is_distilled,
            editing=_EDITING,
            step_distilled=lambda pipe, config: pipe.config.is_distilled,
        ),
    }
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {
        "Flux2AttnProcessor": FusedAttnProcessor,
        "Flux2ParallelSelfAttnProcessor": FusedParallelSelfAttnProcessor,
    }

    @property
    def default_ranges(self) -> Ranges:
        """dev's 64 GB of weights leave room for two of the largest images. klein is narrower."""
        is_dev = self.config.get("num_attention_heads", _DEV_HEADS) >= _DEV_HEADS
        return Ranges(batch="1..2") if is_dev else Ranges()

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, hidden = shapes["transformer_blocks.0.ff.linear_out.weight"]
        return shapes_of.flux(shapes) | {
            "mlp_ratio": hidden / width,
            "timestep_guidance_channels": shapes["time_guidance_embed.timestep_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_guidance_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config = self.settings
        inputs = examples.streams(config, size.tokens(self.patch), batch, text_tokens, generator)
        inputs |= examples.ids(config, size, self.patch, text_tokens)
        inputs["txt_ids"][:, -1] = torch.arange(text_tokens)
        return inputs | ({"guidance": torch.full((batch,), 4.0)} if config.guidance_embeds else {})
