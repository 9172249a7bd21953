"""The data that a comparison produces, with its verdict, its summary and its JSON form."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only

from trt_attn import staging
from trt_attn.families.video import Sound
from trt_attn.skipping.config import ForecastConfig

_MEDIA = ("_pixels", "_sound")  # how the fields end that JSON leaves out
_OPS = {"FusedQKNormRope": "norm", "FlashAttention": "attention", "SparseAttention": "attention"}


@dataclass(frozen=True)
class Layer:
    """The result of one check, represented by the output that came nearest to its limit."""

    path: str  # of the PyTorch module; empty for the whole model
    kind: str  # "weights", "linear" (a quantised GEMM), "module", "block", "glue", "model" or an op type
    view: str  # "isolated", "accumulated", "shipped" or "determinism"
    stage: str  # the path of the enclosing block, or else the same as `path`
    output: str  # the value's name in the graph or in the op's contract, or the weight's name in the checkpoint
    measure: str  # "error" (relative L2), "token" (the worst one's), "misrounded" or "changed" (shares), or "promise"
    value: float
    limit: float
    passed: bool
    component: str = ""  # the graph that it belongs to, if that is not the bundle's first

    @property
    def column(self) -> str | None:
        """The table's column. Weights, quantised GEMMs and determinism have none, and show only when they fail."""
        if self.kind in ("weights", "linear") or self.view == "determinism":
            return None
        return _OPS.get(self.kind, "layer" if self.view == "isolated" else "accumulated")

    @property
    def share(self) -> float:
        """The value as a fraction of the limit."""
        if not math.isfinite(self.value) or (self.value and not self.limit):
            return math.inf
        return self.value and self.value / self.limit

    def __str__(self) -> str:
        return f"{self.path or 'the whole model'} ({self.kind}, {self.view})"


@dataclass(frozen=True)
class Breakdown:
    """Where a failed output's error lies: RMS errors, relative to the RMS of the whole reference output."""

    path: str
    kind: str
    output: str
    real_heads: bool  # If not, a head stands for a group of neighbouring channels.
    by_token: list[float]
    by_head: list[float]
    cells: list[list[float]]  # for each head, by runs of tokens


@dataclass(frozen=True)
class ImageSettings:
    size: str
    frames: int | None  # of a video
    steps: int
    text_tokens: int
    seed: int
    cache_threshold: float | None
    min_psnr: float | None
    forecast: ForecastConfig | None = None
    sparsity: float | None = field(default=None, kw_only=True)
    fps: int | None = None  # of a video, if the model's is known

    @property
    def noun(self) -> str:
        return "videos" if self.frames else "images"

    def __str__(self) -> str:
        frames = f"{self.frames} frame{'s' * (self.frames > 1)} of " if self.frames else ""
        cache = "" if self.cache_threshold is None else f", cache threshold {self.cache_threshold:g}"
        cache += f", {self.forecast}" if self.forecast else ""
        cache += f", sparsity {self.sparsity:g}" if self.sparsity else ""
        return f"{frames}{self.size}, {self.steps} step{'s' * (self.steps > 1)}, seed {self.seed}{cache}"


@dataclass(frozen=True)
class Score:
    """How near one image or video is to another, in 8-bit pixels. NaN if either was not finite."""

    psnr: float  # in dB
    ssim: float
    identical: bool  # Then the PSNR is infinite, which is null in JSON.
    drift: list[float]  # the relative L2 error of the latents after each step; empty if the steps differ
    lpips: float | None = field(default=None, kw_only=True)  # None without the lpips extra and its weights
    frame_psnrs: list[float] = field(default_factory=list, kw_only=True)  # of each frame, if there are several
    sound_psnr: float | None = field(default=None, kw_only=True)  # None without sound

    @property
    def lowest_psnr(self) -> float:
        """What --min-psnr judges: an image's PSNR, or the lowest among a video's frames and its sound."""
        return min([*(self.frame_psnrs or [self.psnr]), *([] if self.sound_psnr is None else [self.sound_psnr])])

    def video_psnrs(self) -> dict[str, float]:
        """The worst frame's and the sound's, where there are any, by the title of their column."""
        worst = {"Worst frame": min(self.frame_psnrs)} if self.frame_psnrs else {}
        return worst | ({} if self.sound_psnr is None else {"Sound": self.sound_psnr})


@dataclass(frozen=True)
class ImageResult(Score):
    """The bundle's image for one prompt, against that of PyTorch in the same dtype, which never caches."""

    prompt: str
    passed: bool
    noise_floor: Score | None  # PyTorch's image against the one with its transformer in fp32
    uncached: Score | None  # where steps or blocks of attention are skipped, the bundle's score with none skipped
    skipped: int | None  # how many of the transformer's calls were forecast, or ran only the first block
    calls: int | None  # one for each step, or two with classifier-free guidance
    pytorch_pixels: np.ndarray = field(repr=False, compare=False)  # uint8 [frames, height, width, 3]; not in JSON
    bundle_pixels: np.ndarray = field(repr=False, compare=False)
    plain: Score | None = None  # where steps are skipped, the bundle's score when asked only for as many as it computed
    plain_steps: int | None = None
    plain_pixels: np.ndarray | None = field(default=None, repr=False, compare=False)
    pytorch_sound: Sound | None = field(default=None, repr=False, compare=False)  # not in JSON
    bundle_sound: Sound | None = field(default=None, repr=False, compare=False)

    def scores(self) -> dict[str, Score]:
        """The scores that were measured, by label."""
        skipping, exact = ("cached", "uncached") if self.calls else ("sparse", "dense")
        ours: dict[str, Score] = {skipping: self, exact: self.uncached} if self.uncached else {"bundle": self}
        if self.plain:
            ours[f"{self.plain_steps} plain step{'s' * (self.plain_steps != 1)}"] = self.plain
        return ours | ({"noise floor": self.noise_floor} if self.noise_floor else {})


@dataclass(frozen=True)
class LayerCost:
    """What quantising one GEMM alone does."""

    path: str
    layers: list[str]  # the layers that this GEMM joins
    stage: str  # the path of its block, else its own
    format: str
    error: float  # relative, in the output of `stage`
    saved_bytes: int


@dataclass(frozen=True)
class Suggestion:
    rule: str  # for --quantize
    share: float  # of the sum of all GEMMs' squared errors
    added_bytes: int


@dataclass(frozen=True)
class Cost:
    """The cost of quantising, against the unquantised model. It does not affect whether the comparison passes."""

    output: float  # the relative error of the model's output
    blocks: dict[str, float]  # the same for each block alone
    layers: list[LayerCost]
    suggestions: list[Suggestion]  # the largest share first

    def of_component(self, name: str) -> "Cost":
        """The same, with suggestions that name the pipeline's component, as `export --quantize` needs."""
        named = [
            replace(suggestion, rule=",".join(f"{name}.{rule}" for rule in suggestion.rule.split(",")))
            for suggestion in self.suggestions
        ]
        return replace(self, suggestions=named)

    def worst_in(self, stage: str) -> LayerCost:
        return max((layer for layer in self.layers if layer.stage == stage), key=lambda layer: layer.error)

    def by_stage(self) -> dict[str, float]:
        """The blocks, and the layers outside them, in running order."""
        return {layer.stage: self.blocks.get(layer.stage, layer.error) for layer in self.layers}


@dataclass(frozen=True)
class AttentionCost:
    """What 8 bits and sparsity do to one attention call. It does not affect whether the comparison passes."""

    path: str
    precision: str
    skipped: float | None  # the share of its blocks; None if it is dense
    error: float  # relative, against dense attention in float64 on the same Q, K and V


@dataclass(frozen=True)
class ComponentResult:
    """The verdict on one more graph of the bundle. Its checks are among the report's `layers`."""

    name: str  # like text_encoder or vae.decoder
    dtype: str
    size: str  # of its inputs
    passed: bool
    complete: bool
    cost: Cost | None

    def __str__(self) -> str:
        verdict = "FAILED" if not self.passed else "passed" if self.complete else "passed, but did not run as shipped"
        cost = f" Quantising cost {self.cost.output:.2%} of its output." if self.cost else ""
        return f"{self.name} ({self.dtype}; {self.size}) {verdict}.{cost}"


@dataclass
class ReportData:
    backend: str
    dtype: str
    size: str
    layers: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remedy: str | None = None  # for the first failure
    breakdown: Breakdown | None = None  # of the first output that failed
    whole_graph_repeats: dict[str, bool] | None = None  # equal bits, for each other way to run; not part of `passed`
    pytorch_device: str = "cpu"
    images: list[ImageResult] = field(default_factory=list)  # one for each prompt
    image_settings: ImageSettings | None = None
    formats: list[str] = field(default_factory=list)  # of the quantised layers, which `layers` judges as quantised
    cost: Cost | None = None
    components: list[ComponentResult] = field(default_factory=list)
    attention: list[AttentionCost] = field(default_factory=list)  # for each call that is in 8 bits or sparse
    sparsity: float | None = None  # of the sparse ops, where they are checked alone. Whole layers are checked dense.
    sparse_output_error: float | None = None  # of the graph's output, against its dense one; the largest of any graph

    @property
    def passed(self) -> bool:
        return all(layer.passed for layer in self.layers) and all(image.passed for image in self.images)

    @property
    def is_conclusive(self) -> bool:
        """Whether every layer was checked, and any images were held to a limit."""
        return self.complete and (self.image_settings is None or self.image_settings.min_psnr is not None)

    @property
    def complete(self) -> bool:
        """Whether every layer was checked, and the model ran as shipped."""
        shipped = any(layer.view == "shipped" and not layer.component for layer in self.layers)
        return shipped and all(component.complete for component in self.components)

    @property
    def first_failure(self) -> str | None:
        """The path of the first layer that failed. None if none did, even if an image did."""
        return next((layer.path for layer in self.layers if not layer.passed), None)

    def rows(self) -> dict[str, dict[str | None, Layer]]:
        """For each stage, the worst check of each column."""
        rows: dict[str, dict[str | None, Layer]] = {}
        for layer in self.layers:
            row = rows.setdefault(layer.stage, {})
            row[layer.column] = max(row.get(layer.column, layer), layer, key=lambda check: check.share)
        return rows

    def findings(self) -> list[str]:
        """A sentence for each kind of check that has no column in the table."""
        lines = []
        if weights := [layer for layer in self.layers if layer.kind == "weights"]:
            right = sum(layer.passed for layer in weights)
            lines.append(f"Weights: {right} of {len(weights)} layers match the checkpoint.")
        if gemms := [layer for layer in self.layers if layer.kind == "linear"]:
            right, worst = sum(layer.passed for layer in gemms), max(layer.share for layer in gemms)
            lines.append(
                f"Quantised GEMMs: {right} of {len(gemms)} match PyTorch's, at up to {worst:.0%} of the limit. "
                f"In these checks PyTorch has the same {' and '.join(self.formats)} layers."
            )
        if ops := [layer for layer in self.layers if layer.view == "determinism"]:
            ways = "reruns, batch sizes and thread counts" if self.backend == "ort-cpu" else "reruns and batch sizes"
            right = sum(layer.passed for layer in ops)
            lines.append(f"Determinism: {right} of {len(ops)} fused ops gave equal bits across {ways}.")
        if repeats := self.whole_graph_repeats:
            same, other = (", ".join(way for way in repeats if repeats[way] == equal) for equal in (True, False))
            parts = [f"gave {bits} bits {ways}" for bits, ways in (("equal", same), ("other", other)) if ways]
            lines.append(f"The whole graph, whose other ops are outside that promise, {'; it '.join(parts)}.")
        if (shares := [layer.skipped for layer in self.attention if layer.skipped is not None]) and not any(shares):
            lines.append(
                "No block was skipped at this size. Compare at the --size that you will serve, or for a video's "
                "whole length, on captured --inputs."
            )
        elif self.sparse_output_error is not None:
            lines.append(f"Sparsity {self.sparsity:g} changes the model's output by {self.sparse_output_error:.2%}.")
        return lines + [str(component) for component in self.components]

    def summary(self) -> str:
        """The layers' verdict and the images', with a failure first."""
        if not (settings := self.image_settings):
            loss = "quantising" if self.formats else "8-bit or sparse attention" if self.attention else None
            unjudged = f" They do not judge what {loss} does to an image; --prompt shows that."
            return self._layers_summary() + (unjudged if loss and self.passed else "")
        count, failed = len(self.images), sum(not image.passed for image in self.images)
        if any(math.isnan(image.psnr) for image in self.images):
            return f"{failed} of {count} {settings.noun} failed, with NaN or Inf in a run. {self._layers_summary()}"
        has_sound = any(image.sound_psnr is not None for image in self.images)
        part = " of a frame or the sound" if has_sound else " of a frame" if settings.frames else ""
        lowest = f"The lowest PSNR{part} is {show_psnr(min(image.lowest_psnr for image in self.images))}"
        if plain := [image.plain.lowest_psnr for image in self.images if image.plain]:
            lowest += f" ({show_psnr(min(plain))} with as many plain steps)"
        if distances := [image.lpips for image in self.images if image.lpips is not None]:
            lowest += f" and the highest LPIPS {show_lpips(max(distances))}"
        if failed:
            below = f"{failed} of {count} {settings.noun} fell below --min-psnr {settings.min_psnr:g}"
            return f"{below}. {lowest}. {self._layers_summary()}"
        if settings.min_psnr is None:
            unjudged = f"the {settings.noun} were not judged, since no --min-psnr was given"
            return f"{self._layers_summary()} {lowest}; {unjudged}."
        return f"{self._layers_summary()} {lowest}, which meets --min-psnr {settings.min_psnr:g}."

    def _layers_summary(self) -> str:
        failed, where = [layer for layer in self.layers if not layer.passed], f"on {self.backend} at {self.size}"
        if failed:
            return f"{len(failed)} of {len(self.layers)} checks failed {where}. The first is {failed[0]}."
        rest = "" if self.complete else ", but the as-shipped view was not run"
        return f"All {len(self.layers)} checks passed {where}{rest}."

    def write_json(self, path: Path) -> None:
        content: dict[str, Any] = {name: getattr(self, name) for name in ("passed", "complete", "first_failure")}
        fields = asdict(
            self, dict_factory=lambda items: {key: value for key, value in items if not key.endswith(_MEDIA)}
        )
        content |= tree_map_only(
            float, lambda number: number if math.isfinite(number) else None, fields
        )  # JSON has no NaN or Inf.
        with staging.whole_file(path) as file:
            file.write_text(json.dumps(content, indent=1) + "\n")


def show_lpips(distance: float | None) -> str:
    return "none" if distance is None else f"{distance:.3f}"


def show_psnr(psnr: float) -> str:
    return f"{psnr:.1f} dB" if math.isfinite(psnr) else "infinite" if psnr > 0 else "none"
