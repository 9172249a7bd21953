"""The same prompts and seed through PyTorch's transformer and through the bundle, as a PNG and for the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from rich.color import Color
from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.table import Table
from rich.text import Text

from trt_attn import progress
from trt_attn.runtime import load
from trt_attn.tools.demo.shapes import BACKGROUND, SIZE

PROMPTS = ("a red circle", "a blue square", "a yellow triangle", "a green cross")
STEPS, TEXT_TOKENS, SEED = 20, 16, 0
_ZOOM, _MARGIN = 3, 32  # of the PNG


@dataclass(frozen=True)
class Pictures:
    """For each name of a transformer, its images of `PROMPTS` in a grid of two by two."""

    grids: dict[str, Image.Image]
    file: Path

    def save(self) -> None:
        side, font = 2 * SIZE * _ZOOM, ImageFont.load_default(18)
        sheet = Image.new("RGB", (len(self.grids) * (side + _MARGIN) + _MARGIN, side + 2 * _MARGIN), "white")
        pen = ImageDraw.Draw(sheet)
        for index, (name, grid) in enumerate(self.grids.items()):
            left = _MARGIN + index * (side + _MARGIN)
            sheet.paste(grid.resize((side, side), Image.Resampling.NEAREST), (left, _MARGIN))
            pen.text((left + side / 2, _MARGIN / 2), name, "black", font, "mm")
        pen.text((sheet.width / 2, sheet.height - _MARGIN / 2), ", ".join(PROMPTS), "black", font, "mm")
        sheet.save(self.file)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        side = max(2, min(SIZE, options.max_width // len(self.grids) - 2) // 2 * 2)
        coloured = console.color_system is not None and not console.no_color and not options.ascii_only
        table = Table(*self.grids, box=None, pad_edge=False)
        table.add_row(*((_half_blocks if coloured else _ascii_art)(grid, side) for grid in self.grids.values()))
        yield table
        reference, ours = (np.asarray(grid, int) for grid in self.grids.values())
        difference = np.abs(reference - ours)
        yield Text(f"{', '.join(PROMPTS).capitalize()}: {STEPS} steps from the same seed.")
        yield Text(f"Pixels differ by {difference.mean():.2f} of 255 on average, and by {difference.max()} at most.")
        yield Text(f"Saved as {self.file}", overflow="fold")


def _half_blocks(image: Image.Image, side: int) -> Text:
    """Draw two pixels per character: the upper in the foreground colour, the lower in the background colour."""
    pixels, lines = np.asarray(image.resize((side, side), Image.Resampling.BOX)).tolist(), []
    for above, below in zip(pixels[::2], pixels[1::2], strict=True):
        styles = (
            Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
            for upper, lower in zip(above, below, strict=True)
        )
        lines.append(Text.assemble(*(("\N{UPPER HALF BLOCK}", style) for style in styles)))
    return Text("\n").join(lines)


def _ascii_art(image: Image.Image, side: int) -> Text:
    """Draw in plain characters, for a log or a terminal without colour."""
    pixels = np.asarray(image.resize((side, side // 2), Image.Resampling.BOX), int)
    levels = np.digitize(np.abs(pixels - BACKGROUND).max(axis=-1), [45, 120])
    return Text("\n".join("".join(".+#"[level] for level in row) for row in levels))


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """No progress bars, and no warnings about image processors, which this pipeline does not have."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    shown = [library for library in (diffusers_logging, transformers_logging) if library.is_progress_bar_enabled()]
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    for library in shown:
        library.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        for library in shown:
            library.enable_progress_bar()


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread. The ops are so small that threads mostly wait, and on a busy machine take 20 times as long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _grid(pipe: Any) -> Image.Image:
    from diffusers.utils import make_image_grid

    generator = torch.Generator().manual_seed(SEED)
    options = {"height": SIZE, "width": SIZE, "num_inference_steps": STEPS, "max_sequence_length": TEXT_TOKENS}
    return make_image_grid([pipe(prompt, **options, generator=generator).images[0] for prompt in PROMPTS], 2, 2)


@one_thread()
def draw(checkpoint: Path, bundle: Path, file: Path) -> Pictures:
    """Run the pipeline in `checkpoint` as it is and with `bundle` as its transformer, and save both as `file`."""
    with _quiet_loading():
        from diffusers import FluxPipeline

        pipe = FluxPipeline.from_pretrained(checkpoint, dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    ours, grids = load(bundle, device=None if torch.cuda.is_available() else "cpu"), {}
    for name, transformer in {"PyTorch": pipe.transformer, f"trt-attn on {ours.backend}": ours}.items():
        with progress.task(f"Drawing with {name}"):
            pipe.transformer = transformer
            grids[name] = _grid(pipe)
    pictures = Pictures(grids, file)
    pictures.save()
    return pictures
