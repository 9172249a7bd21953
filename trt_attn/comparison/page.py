"""The report as one HTML page, with no scripts and nothing to fetch. This lays out the plots; page.html draws them."""

import base64
import io
import math
import wave
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image

from trt_attn import staging
from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import Breakdown, ImageResult, Layer, show_lpips, show_psnr
from trt_attn.comparison.table import (
    ATTENTION_COLUMNS,
    ATTENTION_LEGEND,
    COLUMNS,
    COST_COLUMNS,
    COST_LEGEND,
    IMAGE_LEGEND,
    attention_rows,
    cost_rows,
    row_state,
    show_cost,
    show_number,
    show_share,
    show_ssim,
    show_suggestions,
    show_value,
)
from trt_attn.families.video import Sound

_WIDTH, _HEIGHT = 440, 170  # of a plot's area
_FLOOR = 1e-9  # An error of zero is drawn here.
_MAX_GAIN = 32  # of a difference image; more would make the last bit look like a fault
_FPS = 16  # for a model whose own is not known
_TITLES = {
    "layer": ("Isolated", "Each layer on PyTorch's inputs"),
    "accumulated": ("Accumulated", "The backend's outputs feed forward; the last point is as shipped"),
    "norm": ("FusedQKNormRope", "Relative error, or the share of outputs not correctly rounded"),
    "attention": ("FlashAttention", "Relative error, or the share of outputs not correctly rounded"),
}


@dataclass(frozen=True)
class Point:
    layer: Layer
    x: float
    y: float
    limit: float  # the y of the layer's limit


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    points: list[Point]
    step: float  # between neighbouring layers
    levels: list[tuple[float, str]]  # the y and the label of each grid line
    marks: list[tuple[float, str]]  # the x and the label of each mark on the depth axis


@dataclass(frozen=True)
class Bars:
    heights: list[float]  # from 0 to 1
    values: list[float]
    top: float
    worst: int


@dataclass(frozen=True)
class Panel:
    """One prompt's part of the page."""

    image: ImageResult
    frame: int  # the frame that differs most
    pictures: list[str]  # as data URLs: PyTorch's, the bundle's, their difference, and any with plain steps
    largest: int  # the largest difference, in levels of 255
    gain: int
    lines: dict[str, list[tuple[float, float]]]  # the drift's points, for each score
    top: float
    animations: list[str]  # of a video, as data URLs: PyTorch's and the bundle's
    sounds: list[str]  # likewise


def write(report: Report, name: str, path: Path) -> None:
    rows = report.rows()
    stages = list(dict.fromkeys(layer.stage for layer in report.layers if not layer.component))
    plots = [_plot(column, [rows[stage].get(column) for stage in stages], stages) for column in _TITLES]
    fps = (report.image_settings.fps if report.image_settings else None) or _FPS
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"value": show_value, "share": show_share, "state": row_state, "number": show_number}
    environment.filters |= {"psnr": show_psnr, "ssim": show_ssim, "lpips": show_lpips}
    environment.filters |= {"cost": show_cost, "cost_rows": cost_rows, "suggestions": show_suggestions}
    text = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        name=name,
        report=report,
        rows=rows,
        columns=COLUMNS,
        plots=[plot for plot in plots if plot],
        panels=[_panel(image, fps) for image in report.images],
        image_legend=IMAGE_LEGEND.format(report.dtype),
        cost_legend=COST_LEGEND,
        cost_columns=COST_COLUMNS,
        attention_legend=ATTENTION_LEGEND,
        attention_columns=ATTENTION_COLUMNS,
        attention_rows=attention_rows(report),
        width=_WIDTH,
        height=_HEIGHT,
        **_breakdown(report.breakdown),
    )
    with staging.whole_file(path) as file:
        file.write_text(text, "utf-8", "replace")


def _plot(column: str, layers: Sequence[Layer | None], stages: Sequence[str]) -> Plot | None:
    """Plot error by depth on a logarithmic axis. Values that are not finite sit on a line of their own at the top."""
    shown = {index: layer for index, layer in enumerate(layers) if layer and layer.kind != "glue"}
    if not shown:
        return None
    sizes = [size for layer in shown.values() for size in (layer.value, layer.limit) if 0 < size < math.inf] or [1.0]
    # An error far below every limit is drawn at the bottom, so that it does not squash the others.
    floor = max(min(layer.limit for layer in shown.values()) / 1000, _FLOOR)
    low, high = math.floor(math.log10(max(min(sizes), floor)) - 0.1), math.ceil(math.log10(max(sizes)) + 0.1)
    lost = any(not math.isfinite(layer.value) for layer in shown.values())
    high += lost
    step = _WIDTH / len(layers)

    def y(value: float) -> float:
        power = min(max(math.log10(max(value, _FLOOR / 10)), low), high) if math.isfinite(value) else high
        return round(_HEIGHT * (high - power) / (high - low), 1)

    points = [
        Point(layer, round((index + 0.5) * step, 1), y(layer.value), y(layer.limit)) for index, layer in shown.items()
    ]
    levels = [(y(10.0**power), f"1e{power}") for power in range(high, low - 1, -math.ceil((high - low) / 6))]
    levels[0] = (0, "NaN/Inf") if lost else levels[0]
    blocks = [index for index, stage in enumerate(stages) if stage.rpartition(".")[2].isdecimal()]
    marks = [((index + 0.5) * step, _short(stages[index])) for index in blocks[:: math.ceil(len(layers) / 10)]]
    return Plot(*_TITLES[column], points, step, levels, marks)


def _short(path: str) -> str:
    return ("s" if path.startswith("single") else "") + path.rpartition(".")[2]


def _breakdown(breakdown: Breakdown | None) -> dict[str, object]:
    if breakdown is None:
        return {}
    top = _top(error for row in breakdown.cells for error in row)
    run = math.ceil(len(breakdown.by_token) / _WIDTH)  # Tokens that share a pixel show as their worst.
    return {
        "tokens": _bars(breakdown.by_token, run),
        "heads": _bars(breakdown.by_head, 1),
        "cells": [
            [round(error / top, 2) if math.isfinite(error) else None for error in row] for row in breakdown.cells
        ],
        "cells_top": top,
    }


def _bars(values: Sequence[float], run: int) -> Bars:
    values, top = [value if math.isfinite(value) else math.inf for value in values], _top(values)
    shown = [max(values[start : start + run]) for start in range(0, len(values), run)]
    return Bars([min(value / top, 1) for value in shown], shown, top, values.index(max(values)))


def _top(values: Iterable[float]) -> float:
    return max((value for value in values if math.isfinite(value)), default=0) or 1


def _panel(image: ImageResult, fps: int) -> Panel:
    difference = np.abs(image.bundle_pixels.astype(np.int16) - image.pytorch_pixels)
    frame = int(np.argmin(image.frame_psnrs or [0]))
    largest = int(difference[frame].max())
    gain = min(255 // max(largest, 1), _MAX_GAIN)
    shown = image.pytorch_pixels, image.bundle_pixels, difference * gain, image.plain_pixels
    pictures = [png_url(pixels[frame]) for pixels in shown if pixels is not None]
    animations = [_webp_url(pixels, fps) for pixels in shown[:2] if len(pixels) > 1]
    sounds = [_wav_url(sound) for sound in (image.pytorch_sound, image.bundle_sound) if sound]
    drifts = {label: score.drift for label, score in image.scores().items() if score.drift}
    top = _top(error for drift in drifts.values() for error in drift)
    step = _WIDTH / len(image.drift)
    lines = {
        label: [
            (round(index * step, 1), round(_HEIGHT * (1 - error / top), 1))
            for index, error in enumerate([0, *drift])
            if error <= top
        ]
        for label, drift in drifts.items()
    }
    return Panel(image, frame, pictures, largest, gain, lines, top, animations, sounds)


def png_url(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return _data_url("image/png", file)


def _webp_url(frames: np.ndarray, fps: int) -> str:
    file = io.BytesIO()
    first, *rest = map(Image.fromarray, frames)
    first.save(file, "WEBP", save_all=True, append_images=rest, duration=round(1000 / fps), quality=90)
    return _data_url("image/webp", file)


def _wav_url(sound: Sound) -> str:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(sound.samples), 2, sound.rate, 0, "NONE", ""))
        writer.writeframes((32767 * sound.samples.T.clip(-1, 1)).round().astype(np.int16).tobytes())
    return _data_url("audio/wav", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
