"""On a GPU: a step of an FP8 bundle's engine, beside that of the same model in bf16. Both must be built.

Usage: python benchmarks/quantized_speed.py BF16_BUNDLE FP8_BUNDLE [--size 1024x1024]
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import trt_attn
from trt_attn.formats.bundle import Bundle

TARGET = 1.3


def engine_seconds(folder: Path, size: str) -> float:
    report: Any = trt_attn.bench(folder, size=size, device="cuda")
    for row in (row for row in report.rows if row.name == "tensorrt"):
        print(f"{folder}: {1e3 * row.seconds:.1f} ms a step, {row.peak_bytes / 2**30:.1f} GiB, on {report.machine}")
        return row.seconds
    sys.exit(f"The engine of {folder} was not timed. {' '.join(report.why_skipped())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bf16", type=Path)
    parser.add_argument("fp8", type=Path)
    parser.add_argument("--size", default="1024x1024")
    options = parser.parse_args()
    plain, quantized = (Bundle.open(each).manifest for each in (options.bf16, options.fp8))
    if plain.formats() or quantized.formats() != ["fp8"] or plain.source.config != quantized.source.config:
        sys.exit("Give two bundles of one model: the first with no --quantize, and the second with --quantize fp8.")
    speed = engine_seconds(options.bf16, options.size) / engine_seconds(options.fp8, options.size)
    print(f"FP8 runs at {speed:.2f}x the speed. The target is {TARGET}x: {'met' if speed >= TARGET else 'MISSED'}.")
    sys.exit(speed < TARGET)


if __name__ == "__main__":
    main()
