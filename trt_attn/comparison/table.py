"""The report as a table in the terminal. The page has the same cells."""

import math
import shlex
from collections.abc import Sequence

from rich.console import RenderResult
from rich.table import Table
from rich.text import Text

from trt_attn.comparison.report_data import Cost, ImageResult, Layer, ReportData, show_lpips, show_psnr

COLUMNS = {"norm": "Norm+RoPE", "attention": "Attention", "layer": "Isolated", "accumulated": "Accumulated"}
IMAGE_LEGEND = "Drift: the latents' relative error. Noise floor: PyTorch in {} against fp32."
COST_COLUMNS = "Layer", "Error", "Costliest GEMM", "Alone"
COST_LEGEND = "Relative errors against the unquantised model, of each layer's output on that model's own values."
ATTENTION_COLUMNS = "Layer", "Precision", "Blocks skipped", "Error"
ATTENTION_LEGEND = "Relative errors of each attention's output, against dense attention in float64 on the same inputs."
_DRIFT_COLUMNS = 4


def render(report: ReportData, width: int) -> RenderResult:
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
    if cost := report.cost:
        yield Text(f"\nWhat quantising cost: {show_cost(cost.output)} of the model's output", "bold")
        yield _cost_table(COST_COLUMNS, cost_rows(cost))
        yield Text(COST_LEGEND, "dim")
        yield from map(Text, show_suggestions(cost))
    if report.attention:
        yield Text("\nWhat faster attention cost", "bold")
        yield _cost_table(ATTENTION_COLUMNS, attention_rows(report), text_columns=(0, 1))
        yield Text(ATTENTION_LEGEND, "dim")
    if report.images and (settings := report.image_settings):
        unquantised = ", unquantised" if report.formats else ""
        yield Text(f"\n{settings.noun.capitalize()} against PyTorch's{unquantised} ({settings})", "bold")
        for image in report.images:
            skipped = f": skipped {image.skipped} of {image.calls} calls" if image.calls else ""
            yield Text(f"{image.prompt!r}{skipped}{'' if image.passed else '  FAIL'}")
            yield _image_table(image)
        yield Text(IMAGE_LEGEND.format(report.dtype), "dim")
    yield from (Text(note, "yellow") for note in report.notes)
    yield Text(report.summary(), ("bold green" if report.is_conclusive else "yellow") if report.passed else "bold red")
    if report.remedy:
        yield Text(report.remedy, "bold")


def _cost_table(columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: Sequence[int] = (0, 2)) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="dim")
    for index, name in enumerate(columns):
        table.add_column(name, justify="left" if index in text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def cost_rows(cost: Cost) -> list[tuple[str, ...]]:
    worst = {stage: cost.worst_in(stage) for stage in cost.by_stage()}
    return [
        (stage, show_cost(error), worst[stage].path.removeprefix(f"{stage}."), show_cost(worst[stage].error))
        for stage, error in cost.by_stage().items()
    ]


def attention_rows(report: ReportData) -> list[tuple[str, ...]]:
    return [
        (layer.path, layer.precision, "" if layer.skipped is None else f"{layer.skipped:.0%}", show_cost(layer.error))
        for layer in report.attention
    ]


def show_cost(error: float) -> str:
    return f"{error:.2%}"


def show_suggestions(cost: Cost) -> list[str]:
    return [
        f"--quantize {shlex.quote(suggestion.rule)} covers {suggestion.share:.0%} of the GEMMs' squared errors, "
        f"for {suggestion.added_bytes / 1e6:,.1f} MB more."
        for suggestion in cost.suggestions
    ]


def _image_table(image: ImageResult) -> Table:
    last = len(image.drift) - 1
    steps = sorted({round(last * column / (_DRIFT_COLUMNS - 1)) for column in range(_DRIFT_COLUMNS)})
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="dim")
    table.add_column(min_width=13)
    has_lpips = image.lpips is not None
    measures = "PSNR", *image.video_psnrs(), "SSIM", *["LPIPS"] * has_lpips
    for name in (*measures, "Drift: step 1", *(f"step {step + 1}" for step in steps[1:])):
        table.add_column(name, justify="right", no_wrap=True)
    for label, score in image.scores().items():
        drift = (show_number(score.drift[step]) for step in steps if score.drift)
        lpips = [show_lpips(score.lpips)] * has_lpips
        style = "bold red" if score is image and not image.passed else ""
        psnrs = score.psnr, *(score.video_psnrs().get(name, math.nan) for name in image.video_psnrs())
        table.add_row(f"  {label}", *map(show_psnr, psnrs), show_ssim(score.ssim), *lpips, *drift, style=style)
    return table


def show_ssim(ssim: float) -> str:
    return f"{ssim:.4f}" if math.isfinite(ssim) else "none"


def show_number(value: float) -> str:
    return f"{value:.1e}" if math.isfinite(value) else "NaN/Inf"


def show_value(layer: Layer) -> str:
    if layer.measure == "promise":
        return "lowered"
    return format(layer.value, ".1e" if layer.value else ".0f") if math.isfinite(layer.value) else "NaN/Inf"


def show_share(layer: Layer) -> str:
    if layer.share <= 1:
        return f"{layer.share:.0%}"
    if math.isinf(layer.share):
        return ""
    return ">99x" if layer.share > 99 else f"{layer.share:.{int(layer.share < 9.95)}f}x"


def row_state(row: dict[str | None, Layer]) -> str:
    views = {layer.view for layer in row.values() if not layer.passed}
    return "ok" if not views else "drift" if views == {"accumulated"} else "FAIL"


def _cell(layer: Layer | None, with_value: bool) -> Text:
    if layer is None:
        return Text()
    value, share = show_value(layer), show_share(layer)
    return Text(f"{value} {share:>4}" if with_value else share or value, "" if layer.passed else "bold red")


def _verdict(row: dict[str | None, Layer]) -> Text:
    state = row_state(row)
    return Text(state, {"ok": "green", "drift": "yellow", "FAIL": "bold red"}[state])
