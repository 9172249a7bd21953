"""What step caching costs and saves in one step of a model with FLUX.1's 19 + 38 blocks.

    python -m benchmarks.step_cache [BUNDLE] [--size 256x256] [--backend NAME] [--rounds 30]

Without a bundle it exports a narrow model with random weights. For TensorRT, give one that has `build --step-cache`:
its uncached step then runs in three parts too. The three kinds of step take turns, in one process.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from diffusers import FirstBlockCacheConfig

import trt_attn
from tests.seeded_models import seeded_flux
from trt_attn.backends.timing import describe_cpu, median_seconds, wall_clock
from trt_attn.families import family_for
from trt_attn.formats.bundle import Bundle
from trt_attn.sizes import parse_size

TARGETS = {"computed, caching on": 1.02, "skipped": 0.05}  # of an uncached step


def measure(folder: Path, size: str, backend: str | None, rounds: int) -> None:
    source = Bundle.open(folder).manifest.source
    uncached, cached = (trt_attn.load(folder, backend=backend) for _ in range(2))
    cached.enable_cache(FirstBlockCacheConfig())
    inputs = family_for(source.config).example_inputs(parse_size(size), 1, 512, torch.Generator().manual_seed(0))
    inputs = {name: x.to(cached.device, cached.dtype) if torch.is_tensor(x) else x for name, x in inputs.items()}

    def step(model: torch.nn.Module, threshold: float) -> None:
        cached.step_cache.threshold = threshold
        model(**inputs).sample.sum().item()  # This waits for a GPU.

    runs = {
        "uncached": lambda: step(uncached, 0),
        "computed, caching on": lambda: step(cached, -1),
        "skipped": lambda: step(cached, math.inf),
    }
    with torch.no_grad():
        seconds = median_seconds(runs, wall_clock, rounds)
    machine = torch.cuda.get_device_name() if cached.device.type == "cuda" else describe_cpu()
    print(f"{cached.backend} on {machine}, {size}, 512 text tokens, median of {rounds}")
    for name, each in seconds.items():
        share, target = each / seconds["uncached"], TARGETS.get(name)
        verdict = f"  target {target:.0%}: {'met' if share <= target else 'missed'}" if target else ""
        print(f"{name:22}{1e3 * each:9.1f} ms {share:8.1%}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", type=Path)
    parser.add_argument("--size", default="256x256")
    parser.add_argument("--backend")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.bundle is None:
            seeded_flux(num_layers=19, num_single_layers=38).save_pretrained(Path(scratch, "checkpoint"))
            options.bundle = trt_attn.export(Path(scratch, "checkpoint"), Path(scratch, "bundle"))
        measure(options.bundle, options.size, options.backend, options.rounds)


if __name__ == "__main__":
    main()
