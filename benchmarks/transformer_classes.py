"""Exports each transformer class of the installed diffusers, and judges it in fp32 at sizes that no example had.

Usage, from the repository's root: python -m benchmarks.transformer_classes [CLASS ...] [--results FILE]

With --results, a class that the file has is run again only if it is named. Exits with 1 if a class gives a wrong
result, fails with anything but a refusal, or has no case.
"""

import argparse
import json
import logging
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tests.transformer_classes.cases import installed_classes
from tests.transformer_classes.judge import CASES, NOT_IMAGE_OR_VIDEO, Result, judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("classes", nargs="*", metavar="CLASS", help="a class, or the start of its name")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the results between runs")
    options = parser.parse_args()
    logging.getLogger("trt_attn").setLevel(logging.ERROR)

    classes = [name for name in installed_classes() if name not in NOT_IMAGE_OR_VIDEO]
    if unknown := [start for start in options.classes if not any(name.startswith(start) for name in classes)]:
        parser.error(f"diffusers has no image or video transformer named {unknown[0]}.")
    stored = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    results = {name: Result(**fields) for name, fields in stored.items() if name in classes}
    print(f"{'Class':42}{'Export':16}{'Attention':>10}{'Norm-RoPE':>11}{'Error':>9}")
    for name in classes:
        if options.classes and not name.startswith(tuple(options.classes)):
            continue
        if options.classes or name not in results:
            results[name] = _result_of(name)
        print(_row(name, results[name]), flush=True)
        if options.results:
            options.results.write_text(json.dumps({key: asdict(result) for key, result in results.items()}, indent=1))
    _print_totals(list(results.values()), len(classes))
    sys.exit(any(result.is_wrong or result.form in ("failed", "no case") for result in results.values()))


def _result_of(name: str) -> Result:
    if name not in CASES:
        return Result("no case", "Add one to tests/transformer_classes/.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            return judge(name, Path(folder) / "bundle")
        except Exception as error:
            traceback.print_exc(limit=-3)
            return Result("failed", repr(error))


def _row(name: str, result: Result) -> str:
    row = f"{name:42}{result.form:16}"
    if result.form in ("one graph", "runs of blocks"):
        attention = f"{result.attention} of {result.attention + result.attention_left}"
        pairs = f"{result.norm_rope} of {result.norm_rope + len(result.norm_rope_left)}"
        row += f"{attention:>10}{pairs:>11}{result.error:9.0e}{'  WRONG' * result.is_wrong}"
    notes = [result.refusal, *(f"Norm-RoPE left: {reason}." for reason in dict.fromkeys(result.norm_rope_left))]
    notes += [f"Another {argument} is refused, but not by that name." for argument in dict.fromkeys(result.unnamed)]
    return "\n    ".join([row, *filter(None, notes)])


def _print_totals(results: list[Result], installed: int) -> None:
    matching = [result for result in results if result.matches]
    fused = sum(result.attention > 0 and not result.attention_left for result in matching)
    forms = ", ".join(f"{count} {form}" for form, count in Counter(result.form for result in matching).items())
    pairs, left = sum(result.norm_rope for result in matching), sum(len(result.norm_rope_left) for result in matching)
    print(f"\nJudged {len(results)} of {installed} image and video classes.")
    print(f"{len(matching)} match ({forms}), {fused} of them with every attention call fused.")
    print(f"In those, {pairs} of {pairs + left} norm-RoPE pairs are fused.")
    wrong, others = sum(result.is_wrong for result in results), sum(result.other_calls for result in results)
    print(f"{wrong} are wrong, at any size or in any of {others} calls with another flag or mask.")


if __name__ == "__main__":
    main()
