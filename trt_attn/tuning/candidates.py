"""What `tune` chooses between: a way to export, and a way to skip steps."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trt_attn.formats.tuning import Skipping


@dataclass(frozen=True)
class Recipe:
    """Options for `export`, beyond the user's own, and a sparsity to run at. The empty recipe loses nothing."""

    options: tuple[tuple[str, Any], ...] = ()
    labels: tuple[str, ...] = field(default=(), compare=False)
    sparsity: float | None = None

    def plus(self, label: str, **options: Any) -> "Recipe":
        labels = tuple(dict.fromkeys((*self.labels, label)))
        return replace(self, options=tuple((dict(self.options) | options).items()), labels=labels)

    @property
    def dense(self) -> "Recipe":
        """The recipe of the same bundle, with no block skipped."""
        return replace(self, sparsity=None)

    def __str__(self) -> str:
        return ", ".join(self.labels) or "unquantised"


class Candidate(NamedTuple):
    recipe: Recipe = Recipe()
    skipping: Skipping = Skipping()

    @property
    def settings(self) -> Skipping:
        """All that is chosen after the export."""
        return self.skipping.with_sparsity(self.recipe.sparsity)

    def __str__(self) -> str:
        return f"{self.recipe}, {self.skipping}"


@dataclass(frozen=True)
class Trial:
    """A candidate's images of some prompts, against PyTorch's."""

    candidate: Candidate
    psnr: float  # of the worst image; minus infinity if one is not finite
    worst: int  # the index of that image's prompt
    cost: float  # of the transformer's calls, as a share of the empty recipe's with no step skipped
    computed: float  # the share of the calls that ran the whole model
    seconds: float  # for a whole image, here
