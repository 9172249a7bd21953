"""Kernels and bytes of each kind of FLUX.1 block at 1024x1024, before and after the passes for TensorRT. Needs no GPU.

Usage, from the repository's root: python -m benchmarks.step_traffic [GRAPH...] [--list]

It exports one block of each kind with seeded weights, builds each with TensorRT-RTX, and reads the builder's list of
kernels. A kernel's bytes are the sizes of its inputs, weights and outputs, each counted once. TensorRT-RTX has no
plugins, so the graph is cut at the fused ops, whose kernels are left out; `stock` has TensorRT's own in their place.

The list gives sizes only for a fixed shape. An engine for a range of batches, which is the default, has the GEMMs of a
fixed batch of 2, so the target is on that batch's bytes for each image. For the default ranges, kernels are counted.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch
from diffusers import FluxTransformer2DModel

import trt_attn
from tests.backends.kernel_list import Kernel, cut_out_plugins, kernels_of
from trt_attn.backends.profile import bounds_for, profile_for
from trt_attn.backends.tensorrt.passes import optimized
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import cut, spec_of

TARGET_BYTES = 15e9
BLOCKS = {"transformer_blocks.0": 19, "single_transformer_blocks.0": 38}  # and how many of each a step has
GRAPHS = {
    "bf16": {},
    "stock": {},
    "lora": {"max_lora_rank": 32},
    "fp8": {"quantize": "fp8"},
    "fp8-lora": {"quantize": "fp8", "max_lora_rank": 32},
    "nvfp4": {"quantize": "nvfp4"},
}
BATCHES = {"default ranges": None, "batch 2": 2, "batch 1": 1}


def save_checkpoint(folder: Path) -> None:
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16()
    generator = torch.Generator().manual_seed(0)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.normal_(std=0.02, generator=generator)
    model.save_pretrained(folder)


def block_graph(bundle: Bundle, path: str, stock: bool) -> ir.Model:
    (stage,) = (stage for stage in bundle.manifest.stages if stage.path == path)
    model = cut(bundle.load_model(), list(stage.inputs.values()), list(stage.outputs.values()))
    if stock:
        lower(model, "tensorrt")
    else:
        cut_out_plugins(model.graph)
    return model


def before_and_after(bundle: Bundle, model: ir.Model, batch: int | None) -> list[list[Kernel]]:
    bounds = bounds_for(bundle, *((None, None, None) if batch is None else (1024, batch, 512)), None)
    profile = profile_for({str(value.name): TensorSpec.of(spec_of(value)) for value in model.graph.inputs}, bounds)
    arch = "SM120" if "nvfp4" in bundle.manifest.formats() else "SM89"
    return [kernels_of(graph, profile, bundle.path, arch) for graph in (model, optimized(model, profile))]


def measure(name: str, bundle: Bundle, lists_kernels: bool) -> None:
    models = {path: block_graph(bundle, path, name == "stock") for path in BLOCKS}
    for label, batch in BATCHES.items():
        cells, more_kernels, saved = [], 0, 0.0
        for path, repeats in BLOCKS.items():
            before, after = before_and_after(bundle, models[path], batch)
            more_kernels += repeats * (len(after) - len(before))
            cell = f"{len(before)} -> {len(after)}"
            if batch:
                old, new = (sum(kernel.nbytes for kernel in kernels) / batch for kernels in (before, after))
                saved += repeats * (old - new)
                cell += f"; {old / 1e6:.0f} -> {new / 1e6:.0f}"
            cells.append(cell)
            if lists_kernels:
                print(*(f"    {kernel.kind} {kernel.name[:60]} {kernel.outputs}" for kernel in after), sep="\n")
        step = f"{more_kernels:+d}" + (f"; {-saved / 1e9:+.1f} GB" if batch else "")
        missed = name == "bf16" and (more_kernels > 0 or (batch == 2 and saved < TARGET_BYTES))
        print(f"| {name} | {label} | {' | '.join(cells)} | {step} |", "MISSED" * missed, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help=f"any of: {', '.join(GRAPHS)}")
    parser.add_argument("--list", action="store_true", help="print each kernel after the passes")
    options = parser.parse_args()
    if unknown := set(options.graphs) - set(GRAPHS):
        parser.error(f"{unknown.pop()} is not one of: {', '.join(GRAPHS)}")
    print("| Graph | Engine | Double block: kernels; MB an image | Single block | A step |\n|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        save_checkpoint(source := Path(scratch, "checkpoint"))
        for name in options.graphs or GRAPHS:
            folder = trt_attn.export(source, Path(scratch, "bundle"), **GRAPHS[name])
            measure(name, Bundle.open(folder), options.list)


if __name__ == "__main__":
    main()
