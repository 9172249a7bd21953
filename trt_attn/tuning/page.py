"""The report as one HTML page, with no scripts and nothing to fetch. This lays out the plot; page.html draws it."""

import math
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image
from torch import Tensor

from trt_attn import staging
from trt_attn.comparison.page import png_url
from trt_attn.tuning.candidates import Candidate
from trt_attn.tuning.report import COLUMNS, TuneReport

_WIDTH, _HEIGHT = 640, 300  # of the plot's area
_PICTURE_SIDE = 512  # at most
_TICKS = 5


def write(report: TuneReport, pixels: Callable[[Candidate | None, int], Tensor], path: Path) -> None:
    """`pixels` gives a candidate's image of a prompt, or with None, PyTorch's."""
    scores = [score for score in (report.min_psnr, *map(report.worst_psnr, report.trials)) if math.isfinite(score)]
    low, high = 5 * math.floor(min(scores) / 5 - 0.1), 5 * math.ceil(max(scores) / 5 + 0.1)
    fastest = math.ceil(max(1 / trial.cost for trial in report.trials) / _TICKS * 2 + 0.01) * _TICKS / 2

    def x(speed: float) -> float:
        return round(_WIDTH * speed / fastest, 1)

    def y(psnr: float) -> float:
        return round(_HEIGHT * (high - min(max(psnr, low), high)) / (high - low), 1)

    rows = []
    for trial in report.trials:
        worst = min(trial, report.checks.get(trial.candidate, trial), key=lambda half: half.psnr)
        pictures = [_picture(pixels(owner, worst.worst)) for owner in (None, trial.candidate)]
        place = {"x": x(1 / trial.cost), "y": y(worst.psnr), "state": report.state(trial)}
        rows.append(place | {"cells": report.cells(trial), "prompt": report.prompts[worst.worst], "pictures": pictures})
    speeds = [fastest * tick / _TICKS for tick in range(_TICKS + 1)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        report=report,
        rows=rows,
        columns=COLUMNS,
        width=_WIDTH,
        height=_HEIGHT,
        budget=y(report.min_psnr),
        levels=[(y(psnr), psnr) for psnr in range(low, high + 1, 5 * math.ceil((high - low) / 40))],
        marks=[(x(speed), f"{speed:g}x") for speed in speeds],
    )
    with staging.whole_file(path) as file:
        file.write_text(text, "utf-8", "replace")


def _picture(pixels: Tensor) -> str:
    """The image, or a video's last frame, as a data URL."""
    image = Image.fromarray(pixels[-1].numpy())
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return png_url(np.asarray(image))
