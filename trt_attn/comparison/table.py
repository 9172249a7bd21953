"""The report as a table in the terminal. The page has the same cells."""

import math
from typing import TYPE_CHECKING

from rich.console import RenderResult
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from trt_attn.comparison.report import ImageResult, Layer, Report

COLUMNS = {"norm": "Norm+RoPE", "attention": "Attention", "layer": "Isolated", "accumulated": "Accumulated"}
IMAGE_LEGEND = "Drift: the latents' relative error. Noise floor: PyTorch in {} against fp32."
_DRIFT_COLUMNS = 4


def render(report: "Report", width: int) -> RenderResult:
    roomy = width >= 96  # Otherwise the ops show only their shares.
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Layer", overflow="fold")
    for name in COLUMNS.values():
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for stage, row in report.rows().items():
        cells = (_cell(row.get(name), roomy or name in ("layer", "accumulated")) for name in COLUMNS)
        table.add_row(Text(stage or "as shipped"), *cells, _verdict(row))
    yield table
    yield Text("% and x are shares of the limit. 'drift': right alone, wrong on earlier outputs.", "dim")
    yield from map(Text, report.findings())
    if report.images:
        yield Text(f"\nImages against PyTorch's ({report.image_settings})", "bold")
        for image in report.images:
            skipped = f": skipped {image.skipped} of {image.calls} calls" if image.calls else ""
            yield Text(f"{image.prompt!r}{skipped}{'' if image.passed else '  FAIL'}")
            yield _image_table(image)
        yield Text(IMAGE_LEGEND.format(report.dtype), "dim")
    yield from (Text(note, "yellow") for note in report.notes)
    yield Text(report.summary(), ("bold green" if report.complete else "yellow") if report.passed else "bold red")
    if report.remedy:
        yield Text(report.remedy, "bold")


def _image_table(image: "ImageResult") -> Table:
    last = len(image.drift) - 1
    steps = sorted({round(last * column / (_DRIFT_COLUMNS - 1)) for column in range(_DRIFT_COLUMNS)})
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="dim")
    table.add_column(min_width=13)
    for name in ("PSNR", "SSIM", "Drift: step 1", *(f"step {step + 1}" for step in steps[1:])):
        table.add_column(name, justify="right", no_wrap=True)
    for label, score in image.scores().items():
        drift = (show_number(score.drift[step]) for step in steps)
        style = "bold red" if score is image and not image.passed else ""
        table.add_row(f"  {label}", show_psnr(score.psnr), show_ssim(score.ssim), *drift, style=style)
    return table


def show_psnr(psnr: float) -> str:
    return f"{psnr:.1f} dB" if math.isfinite(psnr) else "infinite" if psnr > 0 else "none"


def show_ssim(ssim: float) -> str:
    return f"{ssim:.4f}" if math.isfinite(ssim) else "none"


def show_number(value: float) -> str:
    return f"{value:.1e}" if math.isfinite(value) else "NaN/Inf"


def show_value(layer: "Layer") -> str:
    if layer.measure == "promise":
        return "lowered"
    return format(layer.value, ".1e" if layer.value else ".0f") if math.isfinite(layer.value) else "NaN/Inf"


def show_share(layer: "Layer") -> str:
    if layer.share <= 1:
        return f"{layer.share:.0%}"
    if math.isinf(layer.share):
        return ""
    return ">99x" if layer.share > 99 else f"{layer.share:.{int(layer.share < 9.95)}f}x"


def row_state(row: dict[str | None, "Layer"]) -> str:
    views = {layer.view for layer in row.values() if not layer.passed}
    return "ok" if not views else "drift" if views == {"accumulated"} else "FAIL"


def _cell(layer: "Layer | None", with_value: bool) -> Text:
    if layer is None:
        return Text()
    value, share = show_value(layer), show_share(layer)
    return Text(f"{value} {share:>4}" if with_value else share or value, "" if layer.passed else "bold red")


def _verdict(row: dict[str | None, "Layer"]) -> Text:
    return Text(state := row_state(row), {"ok": "green", "drift": "yellow", "FAIL": "bold red"}[state])
