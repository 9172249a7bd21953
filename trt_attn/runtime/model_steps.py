"""Swaps LoRAs in a transformer that has several graphs, or layers in PyTorch around them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.functional import linear

from trt_attn.backends.step import Step
from trt_attn.lora.inputs import LoraInputs, Selection


class ModelSteps:
    """Has what the LoRA methods use of a `Step`, for the whole model. Copies of the model share it."""

    def __init__(self, model: nn.Module, steps: Sequence[Step]) -> None:
        self._steps, self.source = steps, steps[0].source
        assert self.source is not None
        self.lora_inputs = LoraInputs.of(self.source.bundle.manifest)
        paths = self.lora_inputs.layers if self.lora_inputs else ()
        layers = {path: layer for path in paths if isinstance(layer := model.get_submodule(path), nn.Linear)}
        self._dtypes = {path: layer.weight.dtype for path, layer in layers.items()}  # of those that are in PyTorch
        self._factors: dict[str, list[tuple[Tensor, Tensor]]] = {}  # `down`, and `up` with its scale
        self._biases: dict[str, list[Tensor]] = {}
        self._selection: Selection | None = ()
        for path, layer in layers.items():
            layer.register_forward_hook(partial(self._with_change, path))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def set_loras(self, selection: Selection) -> bool:
        """Swap to the adapters in `selection`, which must fit. Returns whether anything changed."""
        if self._selection is not None and list(selection) == list(self._selection):
            return False
        self._selection = None  # An interrupt leaves a mixture, which must not pass for the old or the new selection.
        for step in self._steps:
            step.set_loras(selection)
        for path, dtype in self._dtypes.items():
            placed = partial(Tensor.to, device=self._steps[0].device, dtype=dtype)
            weights = [(weight, scale) for factors, scale in selection if (weight := factors.weights.get(path))]
            self._factors[path] = [
                (placed(weight.down), placed(weight.up.float() * (scale * float(weight.strength))))
                for weight, scale in weights
            ]
            biases = [(factors.biases[path], scale) for factors, scale in selection if path in factors.biases]
            self._biases[path] = [placed(bias * scale) for bias, scale in biases]
        self._selection = selection
        return True

    def _with_change(self, path: str, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        for down, up in self._factors.get(path, ()):
            x = arguments[0][..., : down.shape[1]]  # A sibling model's input may be narrower.
            output = output + linear(linear(x, down.to(x.device)), up.to(x.device))
        for bias in self._biases.get(path, ()):
            output = output + bias.to(output.device)
        return output
