"""An adapter's tensor, which may lie in a file or in memory."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from trt_attn.errors import InputError


class Source(Protocol):
    """An adapter's tensor. `str()` gives its name and where it is stored."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def check_dtype(self) -> None:
        """Raise InputError unless the tensor is floating-point, with at least one axis and no empty axis."""

    def rows(self, start: int, stop: int) -> "Source": ...

    def read(self) -> Tensor: ...


@dataclass(frozen=True)
class InMemory:
    name: str
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def check_dtype(self) -> None:
        if not (self.values.is_floating_point() and self.values.ndim and self.values.numel()):
            raise InputError(f"{self} is {self.values.dtype} {list(self.shape)}, which no layer has. Correct the LoRA.")

    def rows(self, start: int, stop: int) -> "InMemory":
        return replace(self, values=self.values[start:stop])

    def read(self) -> Tensor:
        return self.values.detach().cpu().contiguous()

    def __str__(self) -> str:
        return self.name
