"""FLUX.2 klein's KV variant. It has klein's class and shapes, so only its pipeline shows that it keeps K and V."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from trt_attn.families.base import Family, Pictures, Pipeline
from trt_attn.families.flux2 import Flux2


class Flux2KV(Family):
    class_name = Flux2.class_name
    only_for_pipeline = "Flux2KleinKVPipeline"
    original_names, sibling_layers = Flux2.original_names, Flux2.sibling_layers
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        only_for_pipeline: replace(
            Flux2.pipelines["Flux2KleinPipeline"],
            guided=lambda pipe: False,
            step_distilled=lambda pipe, config: False,  # Its own defaults are the distilled model's.
            variations=({"image": Pictures(1)}, {"image": Pictures(2)}),
        )
    }

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        """With the processors that its pipeline gives it."""
        from diffusers.models.transformers import transformer_flux2 as original

        model = super().model(dtype)
        for block in model.transformer_blocks:
            block.attn.set_processor(original.Flux2KVAttnProcessor())
        for block in model.single_transformer_blocks:
            block.attn.set_processor(original.Flux2KVParallelSelfAttnProcessor())
        return model
