"""From a model's original tensor names to diffusers'.

diffusers' converters hold the whole checkpoint in memory and assume FLUX.1-dev's width, so each family states its
names as a table instead. The tests hold those tables to the converters.
"""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

Rows = list[tuple[Fraction, Fraction]]  # ranges of a tensor's rows, as shares of them all
Layers = dict[str, Rows]  # the diffusers layers that one original layer holds
Names = Mapping[str, Layers]  # `#` stands for a block's index

ALL_ROWS: Rows = [(Fraction(0), Fraction(1))]
_HALF = Fraction(1, 2)


def split(shares: Mapping[str, int]) -> Layers:
    """Layers that lie one after another, with rows in those proportions."""
    edges = [Fraction(edge, sum(shares.values())) for edge in accumulate(shares.values(), initial=0)]
    return {name: [rows] for name, rows in zip(shares, pairwise(edges), strict=True)}


def thirds(first: str, second: str, third: str) -> Layers:
    """Layers of one size that lie one after another, such as Q, K and V."""
    return split({first: 1, second: 1, third: 1})


def interleaved(layers: Sequence[str], turns: int) -> Layers:
    """Layers of one size that take so many turns, such as Q, K and V head by head."""
    runs = list(pairwise(Fraction(edge, len(layers) * turns) for edge in range(len(layers) * turns + 1)))
    return {layer: runs[index :: len(layers)] for index, layer in enumerate(layers)}


def swapped(name: str) -> Layers:
    """A layer whose two halves change places."""
    return {name: [(_HALF, Fraction(1)), (Fraction(0), _HALF)]}


def names(table: Mapping[str, str | Layers], old_prefix: str = "", new_prefix: str = "") -> dict[str, Layers]:
    full = {old: split({new: 1}) if isinstance(new, str) else new for old, new in table.items()}
    return {old_prefix + old: {new_prefix + new: rows for new, rows in each.items()} for old, each in full.items()}


def same(*layers: str) -> dict[str, str]:
    """Layers that keep their names, under a prefix that changes."""
    return {layer: layer for layer in layers}


def flat(layer: str) -> str:
    """kohya writes underscores for dots."""
    return layer.replace(".", "_")


def diffusers_layers(table: Names, layer: str) -> Layers | None:
    """Where an original layer goes. Its name may have dots or underscores."""
    name = flat(layer)
    index = re.search(r"(?<=_)\d+(?=_|$)", name)
    general = f"{name[: index.start()]}#{name[index.end() :]}" if index else name
    for old, found in table.items():
        if flat(old) in (name, general):
            return {new.replace("#", index[0] if index else ""): rows for new, rows in found.items()}
    return None
