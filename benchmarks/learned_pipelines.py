"""Exports tiny pipelines whose calls are learned with --components all, and judges each beside diffusers.

Usage: python -m benchmarks.learned_pipelines [NAME ...] [--keep DIR]
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

import trt_attn
from tests import learned_pipelines as cases
from trt_attn.families.pipelines import no_progress_bars
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import graphs

_LIMIT = 1e-4  # in fp32


def judge(name: str, folder: Path) -> bool:
    """Print the case's row, and return whether it passed. A bundle that is already in `folder` is used again."""
    source, bundle, start = folder / name, folder / f"{name}-bundle", time.process_time()
    if not bundle.exists():
        options = {"components": "all"} | cases.EXPORT_OPTIONS.get(name, {})
        trt_attn.export(cases.save(name, source), bundle, **options)
    seconds, opened = time.process_time() - start, Bundle.open(bundle)
    own = [graph.manifest for graph in opened.graphs()]
    form = "runs of blocks" if own[0].source.route and own[0].source.route.blocks else "whole"
    unfused = sum(len(manifest.fusion["left"]) for manifest in own)
    errors = cases.errors(name, source, bundle)
    cases.run_at_range_ends(name, bundle)
    cells = name, form, len(own), len(graphs(opened)) - len(own), unfused, f"{max(errors):.1e}", f"{seconds:.0f}"
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return max(errors) < _LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases.REQUESTS))
    parser.add_argument("--keep", type=Path, help="a folder for the pipelines and their bundles")
    options = parser.parse_args()
    logging.getLogger("trt_attn").setLevel(logging.ERROR)
    print("| Pipeline | Transformer | Its graphs | Other graphs | Unfused attention | Largest error | Export, CPU s |")
    failed = []
    with tempfile.TemporaryDirectory() as scratch, no_progress_bars():
        for name in options.names:
            try:
                failed += [] if judge(name, options.keep or Path(scratch)) else [name]
            except Exception:  # The other rows stand.
                logging.exception("%s failed.", name)
                failed.append(name)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
