"""What a loaded component returns in place of an output that its graph does not compute."""

from typing import Any, Self

import torch
from torch import Tensor

from trt_attn.errors import InputError


class LeftOut(Tensor):
    """Keeps the output's place in the result, so that the other outputs keep their positions. Any use is refused."""

    _output: str

    def __new__(cls, output: str) -> Self:
        tensor = torch.empty(0).as_subclass(cls)
        tensor._output = output
        return tensor

    def __init__(self, output: str) -> None:
        """`output` is its path in the result, such as `hidden_states.3`."""

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LeftOut({self._output!r})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to:  # Offloading hooks move every output.
            return args[0]
        used = next(x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        raise InputError(
            f"The output {used._output} was left out of this bundle, since its pipeline does not read it by default. "
            "To read it, leave this component out of --components."
        )
