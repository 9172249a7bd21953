"""Where a family's tokens are: which tensors a rank takes a slice of, and which streams each attention joins."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families.attention import broadcastable

TEXT, IMAGE = "encoder_hidden_states", "hidden_states"  # diffusers' names for the two token streams
IDS = ("img_ids", "txt_ids")
RESIDUALS = ("controlnet_block_samples", "controlnet_single_block_samples")  # for each list of blocks

Arguments = Mapping[str, Any]  # of the model's `forward`, by name


class Layout:
    """The layout of FLUX.1 and FLUX.2. Each tensor is cut evenly by its own length, so one stream's are cut alike."""

    options: ClassVar[str] = "joint_attention_kwargs"
    required: ClassVar[tuple[str, ...]] = (IMAGE, TEXT, *IDS, "timestep")
    # Arguments by name, with the dimension of their tokens: the model's, the first block's and every block's.
    model_inputs: ClassVar[Mapping[str, int]] = dict.fromkeys((IMAGE, TEXT, *IDS, *RESIDUALS), -2)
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


def check_mask_shape(name: str, mask: Tensor, tokens: int) -> None:
    if mask.ndim != 2 or mask.shape[1] != tokens:
        raise InputError(f"{name} has shape {list(mask.shape)}, expected [batch, {tokens}]. Give every rank all of it.")
