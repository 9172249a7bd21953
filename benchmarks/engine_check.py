"""How near a correct engine comes to the limit of `build`'s check, and how large a fault must be to pass it.

Usage, from the repository's root: python -m benchmarks.engine_check

It needs no GPU. diffusers, in the bundle's dtype, stands for a correct engine that rounds in other places.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import trt_attn
from tests.exporter.models import seeded
from trt_attn.backends.example_inputs import typed_call
from trt_attn.backends.ort import OrtCpu
from trt_attn.engine import reference
from trt_attn.formats.bundle import Bundle
from trt_attn.sizes import Size
from trt_attn.tools.demo import PIPELINE

_SEEDS = 3


def measure(model: Any, folder: Path) -> tuple[float, float, float]:
    """The lowest and highest limit, and the largest share of it that diffusers' error takes."""
    model.save_pretrained(folder / "checkpoint")
    bundle = Bundle.open(trt_attn.export(folder / "checkpoint", folder / "bundle"))
    family, generators = bundle.manifest.family(), [torch.Generator().manual_seed(seed) for seed in range(_SEEDS)]
    examples = [family.example_inputs(Size(64, 64), 1, 8, generator) for generator in generators]
    calls = [typed_call(bundle.manifest, family, example) for example in examples]
    results = reference.compute(OrtCpu(bundle, None), bundle.load_model(), [feed for _, feed in calls], ["sample"])
    with torch.no_grad():
        samples = [model(**arguments, return_dict=False)[0] for arguments, _ in calls]
    verdicts = [result["sample"].verdict(sample) for result, sample in zip(results, samples, strict=True)]
    limits = [verdict.limit for verdict in verdicts]
    return min(limits), max(limits), max(verdict.value / verdict.limit for verdict in verdicts)


def main() -> None:
    models = {
        "The demo's, bf16": FluxTransformer2DModel.from_pretrained(PIPELINE / "transformer", dtype=torch.bfloat16),
        "The demo's, fp16": FluxTransformer2DModel.from_pretrained(PIPELINE / "transformer", dtype=torch.float16),
        "FLUX.1, 19 + 38 blocks": seeded("flux1", num_layers=19, num_single_layers=38, num_attention_heads=1),
        "FLUX.2": seeded("flux2"),
        "Qwen-Image": seeded("qwen"),
    }
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as folder:
            low, high, share = measure(model, Path(folder))
        print(f"{name}: limit {low:.1%} to {high:.1%}, of which diffusers takes at most {share:.0%}", flush=True)


if __name__ == "__main__":
    main()
