"""Time and peak memory of `trt-attn export` on synthetic checkpoints with FLUX.1-dev's shapes.

Usage: python benchmarks/export_size.py SCRATCH_FOLDER [--depths 2+4 19+38] [--stock 2+4] [--dense]

The weights are zeros in sparse files, unless --dense writes random ones. A step's output is deleted before the next
step, so the folder needs room for one bundle (24 GB at full depth), and with --dense for the checkpoint too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEMORY_TARGET, FIXED_SECONDS, TIMES_COPY = 2**30, 45, 1.5
_CONFIG = {"_class_name": "FluxTransformer2DModel", "guidance_embeds": True}


def write_checkpoint(folder: Path, depth: str, dense: bool) -> None:
    import torch

    from trt_attn.families import family_for

    config = _CONFIG | dict(zip(("num_layers", "num_single_layers"), map(int, depth.split("+")), strict=True))
    header, size = {}, 0
    for name, tensor in family_for(config).model(torch.bfloat16).state_dict().items():
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
        size += tensor.nbytes
    if (needed := size * (1 + dense)) > (free := shutil.disk_usage(folder.parent).free):
        sys.exit(f"Depth {depth} needs {needed / 1e9:.0f} GB, but {folder.parent} has {free / 1e9:.0f} GB free.")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    text, noise = json.dumps(header).encode(), (torch.randn(1 << 24) / 50).bfloat16().view(torch.uint8).numpy()
    with (folder / "diffusion_pytorch_model.safetensors").open("wb") as file:
        end = file.write(len(text).to_bytes(8, "little") + text) + size
        while dense and file.tell() < end:
            file.write(noise.data)
        file.truncate(end)
        os.fsync(file.fileno())


def copy(source: Path, output: Path) -> None:
    """Every byte, holes included, and through to the disk, as an export writes its weights."""
    output.mkdir()
    for path in source.iterdir():
        with path.open("rb") as old, (output / path.name).open("wb") as new:
            shutil.copyfileobj(old, new, 1 << 21)
            new.flush()
            os.fsync(new.fileno())


def stock_export(source: Path, output: Path) -> None:
    import torch
    from diffusers import FluxTransformer2DModel

    from trt_attn.families import family_for
    from trt_attn.sizes import Size

    model = FluxTransformer2DModel.from_pretrained(source, torch_dtype=torch.bfloat16).eval()
    inputs = family_for(_CONFIG).example_inputs(Size(64, 48), 2, 5, torch.Generator())
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    dynamic = {name: dict.fromkeys(range(max(1, x.ndim - 1)), torch.export.Dim.DYNAMIC) for name, x in inputs.items()}
    output.mkdir()
    torch.onnx.export(model, (), output / "model.onnx", kwargs=inputs, dynamic_shapes=dynamic, opset_version=23)


def measure(*arguments: object) -> tuple[float, int]:
    """Seconds and peak resident bytes of a new Python process, imports included."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depths", nargs="+", default=["2+4", "19+38"], help="double + single blocks")
    parser.add_argument("--stock", nargs="*", default=["2+4"], help="depths at which torch.onnx.export also runs")
    parser.add_argument("--dense", action="store_true")
    parser.add_argument(
        "--step", nargs=2, help=argparse.SUPPRESS
    )  # Each step has a process, and so a peak, of its own.
    options = parser.parse_args()
    source, output = options.folder / "checkpoint", options.folder / "output"
    if options.step:
        name, depth = options.step
        if name == "write":
            return write_checkpoint(source, depth, options.dense)
        return {"copy": copy, "stock": stock_export}[name](source, output)

    options.folder.mkdir(parents=True, exist_ok=True)
    missed = False
    for depth in options.depths:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            source, output, step = Path(scratch, "checkpoint"), Path(scratch, "output"), (__file__, scratch, "--step")
            measure(*step, "write", depth, *["--dense"] * options.dense)
            print(f"{depth} blocks, {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB")
            commands = {
                "copy": (*step, "copy", depth),
                "trt-attn export": ("-m", "trt_attn", "export", source, "-o", output),
            }
            commands |= {"torch.onnx.export": (*step, "stock", depth)} if depth in options.stock else {}
            results = {}
            for name, command in commands.items():
                seconds, peak = results[name] = measure(*command)
                print(f"  {name:18} {seconds:6.1f} s {peak / 2**30:6.2f} GiB", flush=True)
                shutil.rmtree(output)
            (seconds, peak), limit = results["trt-attn export"], FIXED_SECONDS + TIMES_COPY * results["copy"][0]
            met = seconds <= limit and peak <= MEMORY_TARGET
            print(f"  {'target':18} {limit:6.1f} s {MEMORY_TARGET / 2**30:6.2f} GiB  {'met' if met else 'MISSED'}")
            missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
