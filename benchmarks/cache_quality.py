"""What step caching costs in the demo model's images: steps skipped and PSNR against uncached PyTorch, by threshold.

Usage, from the repository's root: python -m benchmarks.cache_quality [--steps 28] [--thresholds 0.1 0.2]
"""

import argparse
import tempfile
from collections.abc import Sequence
from statistics import mean

import trt_attn
from trt_attn.comparison.report_data import Score
from trt_attn.tools.demo import PIPELINE
from trt_attn.tools.demo.shapes import SIZE

_PROMPTS = ["a red circle", "a blue square", "a green triangle", "a yellow cross"]


def print_row(label: str, skipped: str, scores: Sequence[Score | None]) -> None:
    psnr, ssim = [each.psnr for each in scores if each], [each.ssim for each in scores if each]
    print(f"| {label} | {skipped} | {mean(psnr):.1f} | {min(psnr):.1f} | {mean(ssim):.4f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.05, 0.1, 0.2, 0.4])
    options = parser.parse_args()
    print(f"The demo model on ort-cpu, {len(_PROMPTS)} prompts at {SIZE}x{SIZE}\n")
    print(f"| Threshold | Steps skipped, of {options.steps} | Mean PSNR, dB | Lowest PSNR, dB | Mean SSIM |")
    print("|---" * 5 + "|")
    settings = {"prompt": _PROMPTS, "size": SIZE, "steps": options.steps, "layers": "x_embedder"}
    with tempfile.TemporaryDirectory() as scratch:
        bundle = trt_attn.export(PIPELINE, scratch)
        for index, threshold in enumerate(options.thresholds):
            images = trt_attn.compare(bundle, backend="ort-cpu", cache_threshold=threshold, **settings).images
            if index == 0:
                print_row("Noise floor", "", [image.noise_floor for image in images])
                print_row("No caching", "0", [image.uncached for image in images])
            print_row(f"{threshold:g}", f"{mean(image.skipped or 0 for image in images):.1f}", images)


if __name__ == "__main__":
    main()
