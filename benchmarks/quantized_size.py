"""The bundle's size, and export's time and peak memory, for each format at FLUX.1-dev's shapes.

Usage, from the repository's root:
    python -m benchmarks.quantized_size SCRATCH_FOLDER [--depth 19+38] [--formats fp8 nvfp4] [--dense]
                                                       [--calibrate PIXELS] [--build]

The weights are zeros in a sparse file, unless --dense writes random ones. --calibrate adds two seeded calls of that
size. --build also has TensorRT-RTX prove each GEMM's type, for 1024x1024; it needs 3 times the weights in memory.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.export_size import MEMORY_TARGET, measure, write_checkpoint

_SIZE_TARGETS = {"fp8": 13e9, "int8": 13e9, "nvfp4": 9e9}  # at the full depth
_ARCHS = {"fp8": "sm_89", "int8": "sm_80", "nvfp4": "sm_120"}


def write_capture(source: Path, pixels: int, file: Path) -> None:
    import torch

    import trt_attn
    from trt_attn.exporter.checkpoint import Checkpoint
    from trt_attn.families import family_for
    from trt_attn.sizes import Size

    class Model(torch.nn.Module):
        def forward(self, **arguments: object) -> None:
            pass

    family = family_for(Checkpoint.open(source).config)
    with trt_attn.capture(model := Model(), file, step="all"):
        for seed in range(2):  # A single call is refused.
            model(**family.example_inputs(Size(pixels, pixels), 1, 512, torch.Generator().manual_seed(seed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depth", default="19+38", help="double + single blocks")
    parser.add_argument("--formats", nargs="+", default=list(_ARCHS), choices=list(_ARCHS))
    parser.add_argument("--dense", action="store_true")
    parser.add_argument("--calibrate", type=int, metavar="PIXELS")
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.prepare:  # A child's peak memory starts from its parent's, so this has a process of its own.
        write_checkpoint(source := options.folder / "checkpoint", options.depth, options.dense)
        return write_capture(source, options.calibrate or 16, options.folder / "capture")

    options.folder.mkdir(parents=True, exist_ok=True)
    missed = False
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        source, capture, output = (Path(scratch, name) for name in ("checkpoint", "capture", "output"))
        settings = "--depth", options.depth, "--calibrate", options.calibrate or 0, *["--dense"] * options.dense
        measure("-m", "benchmarks.quantized_size", scratch, "--prepare", *settings)
        print(f"{options.depth} blocks, {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.2f} GB in bf16")
        for format in options.formats:
            calibration = ("--calibration", capture) if options.calibrate else ()
            seconds, peak = measure(
                "-m", "trt_attn", "export", source, "-o", output, "--quantize", format, *calibration
            )
            size = sum(path.stat().st_size for path in output.iterdir())
            met = peak <= MEMORY_TARGET and size <= _SIZE_TARGETS[format]
            print(f"  {format:6} {size / 1e9:6.2f} GB {seconds:7.1f} s {peak / 2**30:5.2f} GiB", "MISSED" * (not met))
            if options.build:
                measure("-m", "trt_attn", "build", output, "--arch", _ARCHS[format], "--size", 1024)
                print(f"         built and proved for {_ARCHS[format]}")
            sys.stdout.flush()
            shutil.rmtree(output)
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
