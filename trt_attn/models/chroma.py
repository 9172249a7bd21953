"""Chroma: FLUX.1's blocks with an attention mask, and one small network that makes every block's modulation.

Its pipeline builds the mask as ones and zeros in the model's dtype. So attention adds the mask to its scores, and
padding is made less likely, not hidden. The graph does the same.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.models import examples
from trt_attn.models.base import IMAGE, TEXT, Family, Pipeline
from trt_attn.sizes import Size

MASK = "attention_mask"


class Chroma(Family):
    class_name = "ChromaTransformer2DModel"
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "ChromaPipeline": Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))
    }

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, tokens = self.model().config, size.tokens(self.patch)
        inputs = examples.streams(config, tokens, batch, text_tokens, generator)
        mask = torch.cat([examples.text_mask(batch, text_tokens).float(), torch.ones(batch, tokens)], 1)
        return inputs | examples.ids(config, size, self.patch, text_tokens) | {MASK: mask}

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        image, text, mask = arguments[IMAGE], arguments[TEXT], arguments.get(MASK)
        if mask is None:
            mask = image.new_zeros(len(image), text.shape[1] + image.shape[1])
        if not mask.is_floating_point():
            raise InputError(f"{MASK} is {mask.dtype}, but the graph adds it to the scores. Pass the pipeline's own.")
        return super().graph_inputs(arguments) | {MASK: mask}
