"""Gathers the comparisons of a bundle's other graphs, such as its text encoders and its VAE, into one report."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import ComponentResult
from trt_attn.formats import components
from trt_attn.formats.bundle import Bundle, component_entries

log = logging.getLogger(__name__)

T = TypeVar("T")


def other_graphs(bundle: Bundle) -> dict[str, Bundle]:
    """Every graph but the first, by its name in the report. A transformer's first graph stands for all of its own."""
    graphs = components.graphs(bundle)
    covered = {other.path for graph in graphs.values() if graph.manifest.is_transformer for other in graph.graphs()[1:]}
    return {name: graph for name, graph in list(graphs.items())[1:] if graph.path not in covered}


def add_other_graphs(report: Report, graphs: Mapping[str, T], compare_graph: Callable[[str, T], Report]) -> None:
    """Compare each of `graphs`, and add its checks to `report`, with its name before their paths."""
    for name, graph in graphs.items():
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
        report.attention += [replace(layer, path=inside(layer.path)) for layer in part.attention]
        if part.sparse_output_error is not None:
            report.sparse_output_error = max(part.sparse_output_error, report.sparse_output_error or 0)
        report.components.append(ComponentResult(name, part.dtype, part.size, part.passed, part.complete, part.cost))
        report.formats = list(dict.fromkeys([*report.formats, *part.formats]))
        report.notes += [f"{name}: {note}" for note in part.notes if note not in report.notes]


def all_files(bundle: Bundle) -> list[Path]:
    """The files of the bundle and of its components, which no output may replace."""
    paths = [bundle.path / name for name in component_entries(bundle.path)]
    return [*bundle.files(), *(file for path in paths for file in (path, *path.rglob("*")) if file.is_file())]
