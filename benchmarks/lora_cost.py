"""What LoRA inputs add to a step, and how long a swap takes.

    python -m benchmarks.lora_cost SCRATCH_FOLDER [--source CHECKPOINT] [--rank 32] [--size 512x512] [--backend NAME]
                                  [--dtype NAME]

It exports the model with and without them, and the two take turns in one process. Without a source, the model has
random weights, FLUX.1-dev's width and one block of each kind. For TensorRT, it builds both engines.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import trt_attn
from tests.seeded_models import seeded_flux
from trt_attn.backends.timing import describe_cpu, median_seconds, wall_clock
from trt_attn.formats.bundle import Bundle
from trt_attn.sizes import parse_size
from trt_attn.tools.bench.lora_swap import swapper

_WIDTHS = {"num_attention_heads": 24, "joint_attention_dim": 4096, "pooled_projection_dim": 768}
_TARGET = 0.05


def measure(source: Path, scratch: Path, options: argparse.Namespace) -> None:
    models = {}
    for name, rank in (("plain", None), ("with LoRA inputs", options.rank)):
        folder = trt_attn.export(source, scratch / name, dtype=options.dtype, max_lora_rank=rank)
        if options.backend == "tensorrt":
            trt_attn.build(folder, size=options.size, batch=1)
        models[name] = model = trt_attn.load(folder, backend=options.backend)
    family = Bundle.open(folder).manifest.family()
    inputs = family.example_inputs(parse_size(options.size), 1, 512, torch.Generator().manual_seed(0))
    inputs = {name: x.to(model.device, model.dtype) if torch.is_tensor(x) else x for name, x in inputs.items()}
    runs = {name: lambda each=each: each(**inputs).sample.sum().item() for name, each in models.items()}
    with torch.no_grad():
        seconds = median_seconds(runs | {"swap": swapper(model._step)}, wall_clock, options.rounds)
    machine = torch.cuda.get_device_name() if model.device.type == "cuda" else describe_cpu()
    print(f"{model.backend} on {machine}, {options.size}, 512 text tokens, median of {options.rounds}")
    for name, each in seconds.items():
        print(f"{name:18}{1e3 * each:9.1f} ms")
    cost = seconds["with LoRA inputs"] / seconds["plain"] - 1
    print(f"The inputs add {cost:.1%}; the target of {_TARGET:.0%} is {'met' if cost <= _TARGET else 'missed'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--source", type=Path)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--backend")
    parser.add_argument("--dtype")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        if (source := options.source) is None:
            seeded_flux(num_layers=1, num_single_layers=1, **_WIDTHS).save_pretrained(source := Path(scratch, "model"))
        measure(source, Path(scratch), options)


if __name__ == "__main__":
    main()
