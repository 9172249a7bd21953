"""The families whose graph has documented inputs, which clients of a deployment and of the ONNX file rely on.

A new family does not need this: the export learns its calls from its pipeline.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from trt_attn.errors import InputError, check_merged_scale
from trt_attn.families.base import Bounds, Family, Ranges
from trt_attn.families.layout import Layout
from trt_attn.sizes import Size


class FixedInputFamily(Family, ABC):
    """A family that is exported as one graph, and maps the arguments of `forward` to that graph's inputs."""

    layout = Layout()
    example_lengths: Mapping[str, int] = {}  # what `example_inputs` gives each dimension of `other_bounds`

    def within(self, bounds: Mapping[str, Sequence[int]]) -> Self:
        """The family with example inputs that fit those bounds."""
        ends = {name: bounds.get(name, [length]) for name, length in self.example_lengths.items()}
        lengths = {name: min(max(each[0], self.example_lengths[name]), each[-1]) for name, each in ends.items()}
        (family := copy.copy(self)).example_lengths = lengths
        return family

    @property
    def patch(self) -> int:
        """Pixels along each side of an image token: the VAE shrinks by 8, and a token is 2 x 2 latents."""
        return 16

    @property
    def default_ranges(self) -> Ranges:
        """An engine reserves memory for its largest call, which must fit beside the weights on an 80 GB GPU."""
        return Ranges()

    @property
    def other_bounds(self) -> dict[str, Bounds]:
        """The default for each dynamic dimension that `Ranges` does not give."""
        return {}

    def check_exportable(self) -> None:
        """Raises InputError for a configuration that diffusers builds, but that no graph can serve."""
        axes, head_dim = list(getattr(self.settings, "axes_dims_rope", ())), self.settings.attention_head_dim
        if axes and (sum(axes) != head_dim or any(size % 2 for size in axes)):
            raise InputError(f"axes_dims_rope is {axes}; config.json needs even sizes that add up to {head_dim}.")

    @abstractmethod
    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        """Plausible fp32 arguments for the model's `forward`. `frames` counts a video model's latent frames."""

    def normalize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the optional arguments that the graph always takes."""
        return dict(arguments)

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """The arguments of `forward` for the graph's inputs: the inverse of `graph_inputs`, which the export traces.

        `model` is only for that trace. A family may change it, where an input has no argument to go to.
        """
        return inputs

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """The graph's inputs, in any dtype, from the arguments of the model's `forward`.

        Any other argument that would change the result is refused. A subclass first takes out those that it handles.
        """
        for name, value in arguments.items():
            if name.endswith("attention_kwargs") and isinstance(value, Mapping):
                for key, each in value.items():
                    if key == "scale":
                        check_merged_scale(name, each)
                    if key != "scale" and each is not None:
                        raise InputError(f"The graph cannot honour {name}[{key!r}]. Leave it out.")
            elif name in ("timestep", "target_timestep", "guidance") and not isinstance(value, Tensor | None):
                raise InputError(f"{name} is {type(value).__name__}, expected a tensor with a value for each sample.")
            elif name != "return_dict" and not isinstance(value, Tensor) and value:
                raise InputError(f"The graph cannot honour {name}: it has no input for it. Leave it out.")
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        # Some pipelines repeat the ids for each sample, and diffusers reads the first.
        return {name: x[0] if name.endswith("_ids") and x.ndim == 3 else x for name, x in tensors.items()}
