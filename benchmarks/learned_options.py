"""LoRAs, quantising and `compare` on the tiny pipelines whose calls are learned. Needs no GPU.

Usage, from the repository's root: python -m benchmarks.learned_options [NAME...] [--quantize fp8] [--keep DIR]

Each is exported with one LoRA merged and with inputs for another, both on every linear layer. The table has the verdict
of `compare --prompt`, and the error of the model with the second LoRA on, against PEFT, beside what that LoRA changes.
With --quantize the model is bf16 and calibrated, and has five blocks, so that some are not sensitive.
"""

import argparse
import copy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_leaves

import trt_attn
from tests import tiny_pipelines
from tests.exporter.test_lora import lora_for
from tests.learned_pipelines import EXPORT_OPTIONS
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import stored_calls
from trt_attn.ops.accuracy import relative_error


def export(name: str, folder: Path, quantize: str | None) -> None:
    depth = {"n_layers" if name == "z_image" else "num_layers": 5} if quantize else {}
    pipe = tiny_pipelines.load(tiny_pipelines.save(name, folder / "source", **depth), torch.float32)
    layers = {path: x.weight.shape for path, x in pipe.transformer.named_modules() if isinstance(x, nn.Linear)}
    for seed, lora in enumerate(("merged", "swapped")):
        factors = lora_for(layers, "transformer.", seed=seed)
        save_file({key: x / 2 for key, x in factors.items()}, folder / f"{lora}.safetensors")
    options = {"lora": folder / "merged.safetensors", "max_lora_rank": 4}
    if quantize:
        edit = {"image": tiny_pipelines.picture()} if name in ("qwen21", "klein_kv") else {}
        with trt_attn.capture(pipe, folder / "calls.safetensors", step="all"):
            tiny_pipelines.run(name, pipe, **edit)
        options |= {"dtype": "bf16", "quantize": quantize, "calibration": folder / "calls.safetensors"}
    trt_attn.export(folder / "source", folder / "bundle", **options, **EXPORT_OPTIONS.get(name, {}))


def lora_errors(folder: Path) -> tuple[float, float]:
    """The largest error against PEFT among the kinds of call, and the least that the swapped LoRA changes one."""
    ours = trt_attn.load(folder / "bundle", backend="ort-cpu")
    theirs = tiny_pipelines.load(folder / "source", ours.dtype).transformer

    def results(model: nn.Module) -> list[torch.Tensor]:
        with torch.no_grad():
            outputs = [model(**copy.deepcopy(call)) for call in stored_calls(Bundle.open(folder / "bundle"))]
        return [torch.cat([x.flatten() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]) for out in outputs]

    before = results(ours)
    ours.load_lora_adapter(folder / "swapped.safetensors")
    for name in ("merged", "swapped"):
        theirs.load_lora_adapter(str(folder), weight_name=f"{name}.safetensors", adapter_name=name)
    theirs.set_adapters(["merged", "swapped"])
    expected = results(theirs)
    return max(map(relative_error, results(ours), expected)), min(map(relative_error, before, expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(tiny_pipelines.TRANSFORMERS)}")
    parser.add_argument("--quantize", metavar="FORMAT")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the bundles here, and reuse those it has")
    options, passed = parser.parse_args(), True
    print(
        "| Pipeline | Graphs | Quantised layers | compare | Error against PEFT | The LoRA's change |\n"
        + "|---" * 6
        + "|"
    )
    with TemporaryDirectory() as scratch:
        for name in options.names or tiny_pipelines.TRANSFORMERS:
            folder = (options.keep or Path(scratch)) / f"{name}-{options.quantize}"
            if not (folder / "bundle").exists():
                export(name, folder, options.quantize)
            graphs, call = Bundle.open(folder / "bundle").graphs(), tiny_pipelines.CALLS[name]
            layers = {layer for graph in graphs for linear in graph.manifest.linears() for layer in linear.layers}
            report = trt_attn.compare(
                folder / "bundle", prompt="a boat", size=f"{call['width']}x{call['height']}", steps=3
            )
            verdict = f"{len(report.layers)} passed" if report.passed else f"FAILED at {report.first_failure}"
            error, change = lora_errors(folder)
            passed &= report.passed and error < (change / 2 if options.quantize else 1e-4)
            cells = name, len(graphs), len(layers), f"{verdict}; {report.images[0].psnr:.0f} dB", f"{error:.1e}"
            print("|", *(f"{cell} |" for cell in cells), f"{change:.2f} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
