"""Gathers the comparisons of a bundle's other graphs, such as its text encoders and its VAE, into one report."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import ComponentResult
from trt_attn.formats import components
from trt_attn.formats.bundle import Bundle, component_entries

log = logging.getLogger(__name__)


def other_graphs(bundle: Bundle) -> dict[str, Bundle]:
    """Every graph but the first, by its name in the report."""
    _, *others = components.graphs(bundle).items()
    return dict(others)


def add_other_graphs(report: Report, bundle: Bundle, compare_graph: Callable[[str, Bundle], Report]) -> None:
    """Compare each of `other_graphs`, and add its checks to `report`, with its name before their paths."""
    for name, graph in other_graphs(bundle).items():
        log.info("Comparing %s.", name)
        part = compare_graph(name, graph)

        def inside(path: str, name: str = name) -> str:
            return f"{name}.{path}" if path else name

        if report.passed and not part.passed:
            report.remedy = part.remedy
            report.breakdown = part.breakdown and replace(part.breakdown, path=inside(part.breakdown.path))
        report.layers += [
            replace(layer, path=inside(layer.path), stage=inside(layer.stage), component=name) for layer in part.layers
        ]
        report.components.append(ComponentResult(name, part.dtype, part.size, part.passed, part.complete, part.cost))
        report.formats = list(dict.fromkeys([*report.formats, *part.formats]))
        report.notes += [f"{name}: {note}" for note in part.notes if note not in report.notes]


def all_files(bundle: Bundle) -> list[Path]:
    """The files of the bundle and of its components, which no output may replace."""
    paths = [bundle.path / name for name in component_entries(bundle.path)]
    return [*bundle.files(), *(file for path in paths for file in (path, *path.rglob("*")) if file.is_file())]
