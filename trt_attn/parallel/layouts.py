"""Where each family's tokens are: which tensors a rank takes a slice of, and which streams each attention joins."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import chroma, flux3, qwen_image
from trt_attn.families.attention import broadcastable
from trt_attn.families.base import IMAGE, TEXT, Family
from trt_attn.families.flux1 import RESIDUALS, Flux1
from trt_attn.families.flux2 import Flux2
from trt_attn.families.wan import Wan

Arguments = Mapping[str, Any]  # of the model's `forward`, by name

_IDS = ("img_ids", "txt_ids")


class Layout:
    """The layout of FLUX.1 and FLUX.2. Each tensor is cut evenly by its own length, so one stream's are cut alike."""

    options: ClassVar[str] = "joint_attention_kwargs"
    required: ClassVar[tuple[str, ...]] = (IMAGE, TEXT, *_IDS, "timestep")
    # Arguments by name, with the dimension of their tokens: the model's, the first block's and every block's.
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys((IMAGE, TEXT, *_IDS, *RESIDUALS), -2)
    first_block_inputs: ClassVar[Mapping[str, int]] = {}
    block_inputs: ClassVar[Mapping[str, int]] = {}
    table_outputs: ClassVar[Mapping[str, int]] = {}  # modules that make whole rotary tables
    head: ClassVar[str] = ""  # the module whose output is gathered, if not the model

    def lengths(self, model: Any, given: Arguments) -> dict[str, int]:
        """The tokens of each stream, in the order in which attention joins them."""
        return {name: given[name].shape[1] for name in (TEXT, IMAGE)}

    def streams(self, attention: str, lengths: Mapping[str, int]) -> tuple[str, ...]:
        """The streams that the attention module at the path `attention` joins."""
        return tuple(lengths)

    def mask(self, given: Arguments, tokens: int) -> Tensor | None:
        """Attention's mask over the whole sequence. The mask that reaches a processor only switches this mask on."""
        return broadcastable((given.get(self.options) or {}).get("attention_mask"), len(given[IMAGE]), tokens)

    def changed(self, given: Arguments) -> dict[str, Any]:
        """The arguments, other than the sliced tensors, that a rank replaces."""
        return {}


class _Flux3(Layout):
    options = "attention_kwargs"
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys(
        (IMAGE, TEXT, *_IDS, flux3.REFERENCE, flux3.REFERENCE_IDS), -2
    )

    def lengths(self, model: Any, given: Arguments) -> dict[str, int]:
        return {name: given[name].shape[1] for name in (TEXT, IMAGE, flux3.REFERENCE) if given.get(name) is not None}

    def streams(self, attention: str, lengths: Mapping[str, int]) -> tuple[str, ...]:
        stream_blocks = zip(flux3.Flux3.block_lists, (TEXT, IMAGE, flux3.REFERENCE), strict=False)
        return next(
            ((stream,) for blocks, stream in stream_blocks if attention.startswith(f"{blocks}.")), tuple(lengths)
        )

    def mask(self, given: Arguments, tokens: int) -> None:
        return None


class _Chroma(Layout):
    def mask(self, given: Arguments, tokens: int) -> Tensor | None:
        if (mask := given.get(chroma.MASK)) is None:
            return None
        _check_mask_shape(chroma.MASK, mask, tokens)
        return mask[:, None, None, :] * mask[:, None, :, None]

    def changed(self, given: Arguments) -> dict[str, Any]:
        """Cut the mask to one column, or each block would form the whole outer product again."""
        return {} if given.get(chroma.MASK) is None else {chroma.MASK: given[chroma.MASK][:, :1]}


class _QwenImage(Layout):
    """The rotary tables take their length from the embedded text, so the text is cut only at the first block."""

    options, required = "attention_kwargs", (IMAGE, TEXT, "timestep")
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys((IMAGE, *RESIDUALS), 1)
    first_block_inputs: ClassVar[Mapping[str, int]] = {TEXT: 1}
    block_inputs: ClassVar[Mapping[str, int]] = {"modulate_index": 1}
    table_outputs: ClassVar[Mapping[str, int]] = {"pos_embed": 0}

    def mask(self, given: Arguments, tokens: int) -> Tensor | None:
        if (mask := given.get(qwen_image.MASK)) is None:
            return None
        _check_mask_shape(qwen_image.MASK, mask, given[TEXT].shape[1])
        return torch.nn.functional.pad(mask.bool(), (0, given[IMAGE].shape[1]), value=True)[:, None, None]


class _Wan(Layout):
    """Every rank keeps the whole text, for cross-attention."""

    options, required, head = "attention_kwargs", (IMAGE, TEXT, "timestep"), "proj_out"
    model_inputs: ClassVar[Mapping[str, int]] = {"timestep": 1}  # if there is one for each token
    first_block_inputs: ClassVar[Mapping[str, int]] = {IMAGE: 1}
    table_outputs: ClassVar[Mapping[str, int]] = {"rope": 1}

    def lengths(self, model: Any, given: Arguments) -> dict[str, int]:
        sizes = zip(given[IMAGE].shape[2:], model.config.patch_size, strict=True)
        return {IMAGE: math.prod(size // patch for size, patch in sizes)}

    def mask(self, given: Arguments, tokens: int) -> None:
        return None


def _check_mask_shape(name: str, mask: Tensor, tokens: int) -> None:
    if mask.ndim != 2 or mask.shape[1] != tokens:
        raise InputError(f"{name} has shape {list(mask.shape)}, expected [batch, {tokens}]. Give every rank all of it.")


LAYOUTS: dict[type[Family], Layout] = {
    Flux1: Layout(),
    Flux2: Layout(),
    flux3.Flux3: _Flux3(),
    chroma.Chroma: _Chroma(),
    qwen_image.QwenImage: _QwenImage(),
    Wan: _Wan(),
}
