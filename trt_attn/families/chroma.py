"""Chroma: FLUX.1's blocks with an attention mask, and one small network that makes every block's modulation.

diffusers hands attention the mask's outer product. For a bool mask that hides the padding. The pipeline's own mask is
ones and zeros in the model's dtype, which are added to the scores, so padding is only made less likely. The graph does
either, as `hide_padding` says.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from trt_attn.errors import InputError
from trt_attn.families import examples, shapes_of
from trt_attn.families.attention import FusedAttnProcessor, FusedProcessor
from trt_attn.families.base import IMAGE, TEXT, Pipeline, Shapes
from trt_attn.families.bfl_names import BFL, mlp
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.layout import Arguments, Layout, check_mask_shape
from trt_attn.sizes import Size

MASK, HIDE = "attention_mask", "hide_padding"
_APPROXIMATOR = "distilled_guidance_layer"


class _Layout(Layout):
    def mask(self, given: Arguments, tokens: int) -> Tensor | None:
        if (mask := given.get(MASK)) is None:
            return None
        check_mask_shape(MASK, mask, tokens)
        return mask[:, None, None, :] * mask[:, None, :, None]

    def changed(self, given: Arguments) -> dict[str, Any]:
        """Cut the mask to one column, or each block would form the whole outer product again."""
        return {} if given.get(MASK) is None else {MASK: given[MASK][:, :1]}


class PaddedAttention(TorchFunctionMode):
    """Attention with the mask's outer product, without forming it."""

    def __init__(self, is_real: Tensor, hide: Tensor, text_tokens: int) -> None:
        """`is_real` is `[batch, tokens]`, and `hide` is `[batch]`."""
        super().__init__()
        self.is_real, self.hide, self.text_tokens = is_real, hide, text_tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not sdpa:
            return func(*args, **(kwargs or {}))
        q, k, v, text = kwargs["query"], kwargs["key"], kwargs["value"], self.text_tokens
        # For a real query, one less for the padding's scores is the same as one more for the rest.
        bias = torch.where(self.is_real, 0.0, torch.where(self.hide, -torch.inf, -1.0)[:, None])
        is_real = self.is_real[:, :, None, None]
        out = torch.where(is_real, sdpa(q, k, v, bias.to(q.dtype)[:, None, None]).transpose(1, 2), 0)
        # A padded query's row of the product is all zeros, which hide every key or none.
        unmasked = sdpa(q.transpose(1, 2).narrow(1, 0, text).transpose(1, 2), k, v).transpose(1, 2)
        of_text, of_image = out.split([text, out.shape[1] - text], 1)
        of_text = torch.where(is_real.narrow(1, 0, text) | self.hide[:, None, None, None], of_text, unmasked)
        return torch.cat([of_text, of_image], 1).transpose(1, 2)


class _PaddedProcessor:
    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, *given: Any, padding: tuple[Tensor, Tensor, int]) -> Any:
        with PaddedAttention(*padding):
            return self.processor(*given)


def _embed_any_batch(embedder: Any, times: Tensor) -> Tensor:
    """diffusers makes a list as long as the batch, which fixes its size. So only the first sample goes that way."""
    first, sines = type(embedder).forward(embedder, times[:1]), embedder.time_proj(times).to(times.dtype)
    rest = first[..., sines.shape[1] :].expand(times.shape[0], -1, -1)
    return torch.cat([sines[:, None].expand(-1, rest.shape[1], -1), rest], -1)


class Chroma(FixedInputFamily):
    class_name = "ChromaTransformer2DModel"
    signatures = (f"{_APPROXIMATOR}.in_proj.weight",)
    original_names = BFL | mlp(f"{_APPROXIMATOR}.layers.#", f"{_APPROXIMATOR}.layers.#")
    # Chroma is FLUX.1 without its time embedders and its modulation layers.
    sibling_layers = (
        "^(time|vector|guidance)_in_",
        "^time_text_embed_",
        "_(mod|modulation)_lin$",
        "(^|_)norm(1|1_context|_out)?_linear$",
        "^final_layer_adaLN_modulation_1$",
    )
    layout = _Layout()
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"FluxAttnProcessor": FusedAttnProcessor}
    checkpointing_drops_mask = True
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "ChromaPipeline": Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))
    }

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        hidden, channels = shapes[f"{_APPROXIMATOR}.in_proj.weight"]
        return shapes_of.flux(shapes) | {
            "approximator_num_channels": channels,
            "approximator_hidden_dim": hidden,
            "approximator_layers": shapes_of.depth(shapes, f"{_APPROXIMATOR}.layers"),
        }

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, tokens = self.settings, size.tokens(self.patch)
        inputs = examples.streams(config, tokens, batch, text_tokens, generator)
        mask = torch.cat([examples.text_mask(batch, text_tokens).float(), torch.ones(batch, tokens)], 1)
        return inputs | examples.ids(config, size, self.patch, text_tokens) | {MASK: mask}

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        model.time_text_embed.forward = partial(_embed_any_batch, model.time_text_embed)
        model.set_attn_processor({name: _PaddedProcessor(own) for name, own in model.attn_processors.items()})
        padding = inputs.pop(MASK), inputs.pop(HIDE), inputs[TEXT].shape[1]
        return inputs | {"joint_attention_kwargs": {"padding": padding}}

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs, image, text_tokens = super().graph_inputs(arguments), arguments[IMAGE], arguments[TEXT].shape[1]
        mask = inputs.get(MASK, image.new_ones(len(image), text_tokens + image.shape[1]))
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
