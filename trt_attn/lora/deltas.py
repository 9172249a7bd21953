"""The change that an adapter makes to one layer, computed for a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.lora.keys import Parts
from trt_attn.lora.source import Source

RowReader = Callable[[Tensor], Tensor]  # from row numbers to those rows, in fp32


class Delta(ABC):
    """A change as a matrix. A convolution's change is flattened after its first axis, and a vector is one column."""

    rank: int | None = None  # what its alpha is divided by

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def load(self) -> RowReader: ...

    def is_zero(self) -> bool:
        """Whether the delta is known to be zero without multiplying its factors."""
        return False


@dataclass
class Whole(Delta):
    stored: Source

    def __post_init__(self) -> None:
        self.stored.check_dtype()

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], math.prod(self.stored.shape[1:])

    def load(self) -> RowReader:
        def read(rows: Tensor) -> Tensor:
            first, last = int(rows.min()), int(rows.max())
            return matrix(self.stored.rows(first, last + 1))[rows - first]

        return read

    def is_zero(self) -> bool:
        return not matrix(self.stored).any()


@dataclass
class LowRank(Delta):
    up: Source
    down: Source

    def __post_init__(self) -> None:
        _, self.rank = Whole(self.up).shape
        inner, _ = Whole(self.down).shape
        if self.rank != inner:
            raise InputError(f"{self.up} has rank {self.rank}, but {self.down.name} has {inner}. Download it again.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], Whole(self.down).shape[1]

    def load(self) -> RowReader:
        up, down = matrix(self.up), matrix(self.down)
        return lambda rows: up[rows] @ down

    def is_zero(self) -> bool:
        return not (matrix(self.up).any() and matrix(self.down).any())


@dataclass
class Hadamard(Delta):
    """LoHa."""

    first: LowRank
    second: LowRank

    def __post_init__(self) -> None:
        self.rank = self.first.rank
        if self.first.shape != self.second.shape:
            raise InputError(f"{self.first.up} and {self.second.up.name} are for unlike layers. Download it again.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    def load(self) -> RowReader:
        first, second = self.first.load(), self.second.load()
        return lambda rows: first(rows) * second(rows)


@dataclass
class Kronecker(Delta):
    """LoKr."""

    outer: Delta
    inner: Delta

    def __post_init__(self) -> None:
        self.rank = self.inner.rank or self.outer.rank

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0] * self.inner.shape[0], self.outer.shape[1] * self.inner.shape[1]

    def load(self) -> RowReader:
        outer = self.outer.load()
        inner = self.inner.load()
        height = self.inner.shape[0]
        return lambda rows: (outer(rows // height)[:, :, None] * inner(rows % height)[:, None]).flatten(1)


def factorised(parts: Parts) -> Delta | None:
    """The layer's LoRA, LoKr or LoHa, or None. Removes the tensors that it uses from `parts`."""
    example = next(iter(parts.values()))

    def take(role: str) -> Source:
        if role not in parts:
            raise InputError(f"{example} has no {role} tensor beside it. Download the LoRA again.")
        return parts.pop(role)

    def factor(name: str) -> Delta:
        return Whole(take(name)) if name in parts else LowRank(take(f"{name}_a"), take(f"{name}_b"))

    if parts.keys() & {"up", "down"}:
        return LowRank(take("up"), take("down"))
    if any(role.startswith("lokr") for role in parts):
        return Kronecker(factor("lokr_w1"), factor("lokr_w2"))
    if any(role.startswith("hada") for role in parts):
        return Hadamard(*(LowRank(take(f"hada_w{n}_a"), take(f"hada_w{n}_b")) for n in "12"))
    return None


def matrix(stored: Source) -> Tensor:
    """Read the tensor as an fp32 matrix. Raises InputError if it holds NaN or Inf."""
    if not (values := stored.read().float()).isfinite().all():
        raise InputError(f"{stored} holds NaN or Inf. Download the LoRA again.")
    return values.view(len(values), -1)
