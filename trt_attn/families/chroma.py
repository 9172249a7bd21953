"""Chroma: FLUX.1's blocks with an attention mask, and one small network that makes every block's modulation.

diffusers hands attention the mask's outer product. For a bool mask that hides the padding. The pipeline's own mask is
ones and zeros in the model's dtype, which are added to the scores, so padding is only made less likely. The graph does
either, as `hide_padding` says.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families import examples
from trt_attn.families.base import IMAGE, TEXT, Family, Pipeline
from trt_attn.sizes import Size

MASK, HIDE = "attention_mask", "hide_padding"


class Chroma(Family):
    class_name = "ChromaTransformer2DModel"
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    checkpointing_drops_mask = True
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "ChromaPipeline": Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))
    }

    @property
    def only_adds_mask(self) -> bool:
        """The graphs of release 0.1.0 add the outer product, as diffusers does."""
        return bool(self.exported_inputs) and HIDE not in self.exported_inputs

    def fused_ops(self, attention: nn.Module) -> list[str]:
        """The second attention is for the padding's own queries."""
        return [*super().fused_ops(attention), "FlashAttention"]

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, tokens = self.model().config, size.tokens(self.patch)
        inputs = examples.streams(config, tokens, batch, text_tokens, generator)
        mask = torch.cat([examples.text_mask(batch, text_tokens).float(), torch.ones(batch, tokens)], 1)
        return inputs | examples.ids(config, size, self.patch, text_tokens) | {MASK: mask}

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, image, text_tokens = super().graph_inputs(arguments), arguments[IMAGE], arguments[TEXT].shape[1]
        mask = inputs.get(MASK, image.new_ones(len(image), text_tokens + image.shape[1]))
        if self.only_adds_mask:
            if not mask.is_floating_point():
                raise InputError(f"{MASK} is {mask.dtype}, but this bundle adds it to the scores. Export it again.")
            return inputs | {MASK: mask if MASK in inputs else 0 * mask}
        if mask.dtype != torch.bool and not _is_additive(mask, text_tokens):
            raise InputError(
                f"The graph cannot honour this {MASK}. Pass a bool one, or floats as the pipeline does: ones and zeros "
                "for the text, and ones for the image."
            )
        return inputs | {MASK: mask.bool(), HIDE: torch.full((len(image),), mask.dtype == torch.bool)}


def _is_additive(mask: Tensor, text_tokens: int) -> bool:
    allowed = mask == 1
    allowed[..., :text_tokens] |= mask[..., :text_tokens] == 0
    return mask.is_floating_point() and bool(allowed.all())
