"""Finds how each dynamic dimension of a graph follows the pipeline's request, from its sizes in the probing runs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.exporter.component.graph_set import Seen
from trt_attn.exporter.pipeline.calls import Run
from trt_attn.exporter.pipeline.probes import Learned
from trt_attn.formats import bundle
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.size_rules import CONSTANT, SIDES, Formula, SizeRule, SizeRules

Points = Mapping[str, tuple[Run, int]]  # by a run's label: that run, and a dimension's largest size in it

_ROUNDING = 1.1  # A sound's length is rounded, so two short runs may show too small a slope.


def write_ranges(
    seen: Mapping[Path, Mapping[str, Sequence[Seen]]],
    origins: Mapping[str, Sequence[Run]],
    learned: Learned,
    is_sliced: bool = False,
) -> None:
    """Add the rules to each graph's manifest. Raises InputError for a dimension that follows nothing.

    `seen` is what `write_component` returned, and `origins` has the run of each call that it got, by submodule.
    Any further calls were the user's. With `is_sliced`, the graphs are a VAE's, and take one image at a time.
    """
    ranges = {key: str(value) for key, value in learned.ranges._asdict().items()}
    counts = sorted({run.frames for run in learned.runs})
    step = math.gcd(*(count - counts[0] for count in counts)) or 1
    video = {"frame_step": step, "frame_remainder": counts[0] % step} if learned.makes_video else {"frames": None}
    for folder, dimensions in seen.items():
        manifest = Bundle.open(folder).manifest
        runs = origins[manifest.source.submodule]
        # The edge of a VAE's tile may be a single latent.
        side = learned.runs[0].pixels_per_latent if manifest.source.submodule else learned.patch
        rules = {name: _rule(name, sizes, runs, side, is_sliced) for name, sizes in dimensions.items()}
        record = SizeRules.model_validate(ranges | video | {"is_sliced": is_sliced, "dimensions": rules})
        manifest = manifest.model_copy(update={"source": manifest.source.model_copy(update={"ranges": record})})
        (folder / bundle.MANIFEST).write_text(manifest.to_json())


def _rule(name: str, seen: Sequence[Seen], runs: Sequence[Run], shortest_side: int, is_sliced: bool) -> SizeRule:
    if is_sliced and name == "batch":
        return SizeRule(largest=[{CONSTANT: 1}], low=1)
    formulas: list[Formula] = [{CONSTANT: size} for call, size, is_own in seen if is_own and call >= len(runs)]
    for variation in sorted({runs[call].variation for call, _, is_own in seen if is_own and call < len(runs)}):
        found = [entry for entry in seen if entry.call < len(runs) and runs[entry.call].variation == variation]
        own, pooled = _points([entry for entry in found if entry.is_own], runs), _points(found, runs)
        # A kind of call that only some runs make, such as one with a mask, takes the sizes of the other kinds.
        points = own if own.keys() == pooled.keys() else pooled
        formulas.append(_from_two_runs(name, points) if "small" in points else _from_differences(points))
    scales = [formula[side] for formula in formulas for side in SIDES if formula.keys() - {CONSTANT} == {side}]
    low = round(min(scales, default=0) * shortest_side)
    return SizeRule(
        largest=[dict(terms) for terms in dict.fromkeys(tuple(f.items()) for f in formulas)], low=max(1, low)
    )


def _points(seen: Sequence[Seen], runs: Sequence[Run]) -> Points:
    ordered = sorted(seen, key=lambda entry: entry.size)
    return {runs[call].label: (runs[call], size) for call, size, _ in ordered}


def _from_two_runs(name: str, points: Points) -> Formula:
    """For a component beside a transformer with fixed inputs, whose runs have the text that the transformer got."""
    (small, low), (large, high) = points["small"], points["large"]
    if (low, high) == (small.batch, large.batch):
        return {"batch": 1}
    for side in SIDES:
        if (scale := low / getattr(small, side)) == high / getattr(large, side):
            return {side: scale}
    if low == high:
        raise InputError(f"Its dimension {name} follows neither the batch, the text nor the image, so it has no range.")
    # An encoder may also read a template, whose tokens the pipeline then drops.
    return {"text_tokens": 1, CONSTANT: max(low - small.text_tokens, high - large.text_tokens, 0)}


def _from_differences(points: Points) -> Formula:
    """Each run differs from the base in one way, so the change in the size is that quantity's share."""
    if "base" not in points:
        return {CONSTANT: max(size for _, size in points.values())}
    base, start = points["base"]

    def change(label: str, since: str = "base") -> int:
        return points[label][1] - points.get(since, points["base"])[1] if label in points else 0

    def step(label: str, quantity: str) -> int:
        return _quantity(points[label][0], quantity) - _quantity(base, quantity) if label in points else 0

    def slope(label: str, quantity: str) -> float:
        return max(0, change(label)) / step(label, quantity) if step(label, quantity) else 0

    terms = defaultdict[str, float](float)
    extent = min(("area", *SIDES), key=lambda name: abs(slope("wide", name) * step("tall", name) - change("tall")))
    terms[extent], terms["frames"] = slope("wide", extent), slope("longer", "frames")
    if both := step("wide and longer", extent) * step("wide and longer", "frames"):
        together = max(0, change("wide and longer") - change("wide") - change("longer")) / both
        terms[f"{extent}*frames"] = together
        terms[extent] -= together * base.frames
        terms["frames"] -= together * _quantity(base, extent)
    terms["text_tokens"] = slope("padded", "text_tokens")
    terms[CONSTANT] = start - sum(scale * _quantity(base, term) for term, scale in terms.items())
    if (growth := change("prompt", "padded")) > 0:
        scale = max(1, growth / step("prompt", "prompt_tokens"))
        padding = 0 if growth == step("prompt", "prompt_tokens") else math.gcd(growth, start)
        terms["text_tokens"] += scale
        terms[CONSTANT] += padding - scale * base.prompt_tokens
    if terms["frames"] > 0 and not _counts_frames(points):
        terms["frames"] *= _ROUNDING
    formula = {term: scale for term, scale in terms.items() if abs(scale) > 1e-9}
    if change("batch") > 0:
        if formula.keys() == {CONSTANT}:
            formula = {"batch": change("batch"), CONSTANT: start - change("batch")}
        else:  # The samples' tokens lie along one axis.
            formula = {f"batch*{term}": scale for term, scale in formula.items()}
    # A size that is not linear, such as that of a scaled reference image, must still cover every run.
    shortfall = max(size - _value(formula, run) for run, size in points.values())
    return formula | {CONSTANT: formula.get(CONSTANT, 0) + shortfall} if shortfall > 1e-6 else formula


def _counts_frames(points: Points) -> bool:
    """Whether the dimension is simply the number of frames, or of latent frames."""
    pairs = [points[label] for label in ("base", "longer") if label in points]
    return all(len(run.latents) == 5 and size in (run.frames, run.latents[2]) for run, size in pairs)


def _quantity(run: Run, term: str) -> int:
    known = {CONSTANT: 1, "area": run.height * run.width}
    return math.prod(known[name] if name in known else getattr(run, name) for name in term.split("*"))


def _value(formula: Formula, run: Run) -> float:
    sizes = {"text_tokens": max(run.text_tokens, run.prompt_tokens)}
    factors = {term: [sizes.get(name) or _quantity(run, name) for name in term.split("*")] for term in formula}
    return sum(scale * math.prod(factors[term]) for term, scale in formula.items())
