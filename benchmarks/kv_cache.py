"""What a later step costs against the first, where the references' K and V are kept, beside diffusers in one run.

Usage, from the repository's root:
python -m benchmarks.kv_cache [qwen21] [klein_kv] [--references 4] [--side 256] [--heads 8] [--backend ort-cpu]

Each model has seeded weights and two blocks of each kind, and runs in its real pipeline. The calls of its first and
its second step are then timed alone, in interleaved rounds. The target is a share no higher than diffusers'.
It also gives the memory that the loaded graphs take, and one call's time, with shared weights and with a copy each.
"""

import argparse
import copy
import mmap
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import trt_attn
from tests import tiny_pipelines
from trt_attn.backends import gpu_needs, timing
from trt_attn.backends.example_inputs import feed_at
from trt_attn.backends.ort import OrtCpu
from trt_attn.backends.profile import bounds_for
from trt_attn.backends.shared_weights import SharedMemory
from trt_attn.exporter.device import release_memory
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error

MODELS = ("qwen21", "klein_kv")
_WIDTHS = {"qwen21": {"mlp_ratio": 3}, "klein_kv": {}}  # as in the published models


def two_calls(name: str, pipe: Any, options: argparse.Namespace) -> tuple[list[dict[str, Any]], torch.Tensor]:
    """The transformer's arguments at the first two steps, each with its own cache, and the latents after them."""
    calls, side = list[dict[str, Any]](), options.side
    request = {"height": side, "width": side, "output_type": "latent"}
    request |= {"output_resolution": side} if name == "qwen21" else {}
    pictures = [tiny_pipelines.picture(side, side, seed) for seed in range(options.references)]
    with pipe.transformer.register_forward_pre_hook(
        lambda *hook: calls.append(copy.deepcopy(hook[2])), with_kwargs=True
    ):
        return calls, tiny_pipelines.run(name, pipe, image=pictures, **request)["images"]


def with_empty_cache(model: Any, call: dict[str, Any]) -> Any:
    return model(**call | {"kv_cache": copy.deepcopy(call.get("kv_cache"))})


def measure_sharing(bundle: Bundle, rounds: int) -> str:
    """On ort-cpu: the memory that the graphs' sessions add to the process, and the first graph's time, both ways."""

    def resident() -> int:
        release_memory()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    graphs, shared, added, runs = bundle.graphs(), SharedMemory(), {}, {}
    models = [graph.shared_model for graph in graphs]
    feed = feed_at(
        bundle, models[0].graph, {name: ends[1] for name, ends in bounds_for(bundle, 256, 1, 64, None).items()}
    )
    sessions = []
    for way in ("shared", "a copy each"):
        before = resident()
        for graph, model in zip(graphs, models, strict=True):
            backend = OrtCpu(graph, None).sharing(shared)
            sessions.append(backend.open(model) if way == "shared" else backend.open_piece(model, {}))
        added[way], runs[way] = resident() - before, partial(sessions[-len(graphs)].infer, feed)
    seconds = timing.median_seconds(runs, timing.wall_clock, rounds)
    return "; ".join(f"{way}: {added[way] / 1e6:.0f} MB, {1e3 * seconds[way]:.0f} ms" for way in runs)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    on_gpu = options.backend != "ort-cpu"
    dtype, device = ("bf16", "cuda") if on_gpu else ("fp32", "cpu")
    source = tiny_pipelines.save(name, folder / "source", num_attention_heads=options.heads, **_WIDTHS[name])
    bundle = Bundle.open(trt_attn.export(source, folder / "bundle", dtype=dtype))
    if options.backend == "tensorrt":
        trt_attn.build(bundle.path, size=options.side, batch=1)
    ours = trt_attn.load_pipeline(bundle.path, backend=options.backend)
    pipes = {"trt-attn": ours, "diffusers": tiny_pipelines.load(source, ours.transformer.dtype).to(device)}
    runs, latents = {}, []
    for side, pipe in pipes.items():
        calls, result = two_calls(name, pipe, options)
        latents.append(result)
        runs[f"{side} 0"] = partial(with_empty_cache, pipe.transformer, calls[0])
        runs[f"{side} 1"] = partial(pipe.transformer, **calls[1])
    with torch.no_grad():
        seconds = timing.median_seconds(
            runs, timing.cuda_event_timer() if on_gpu else timing.wall_clock, options.rounds
        )
    shares = {side: seconds[f"{side} 1"] / seconds[f"{side} 0"] for side in pipes}
    for side, share in shares.items():
        first, later = (1e3 * seconds[f"{side} {step}"] for step in range(2))
        print(
            f"| {name} | {side} | {first:.0f} ms | {later:.0f} ms | {share:.3f} |",
            "MISSED" * (share > shares["diffusers"]),
        )
    planned = f"{len(bundle.graphs())} graphs, planned {gpu_needs.stored_bytes(bundle) / 1e6:.0f} MB"
    held = "" if on_gpu else measure_sharing(bundle, options.rounds)
    print(f"| {name} | The latents differ by {relative_error(*latents):.1e} | {planned} | {held} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(MODELS)}")
    for option, default in {"references": 4, "side": 256, "heads": 8, "rounds": 9}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--backend", default="ort-cpu")
    options = parser.parse_args()
    print(f"{options.backend}; {timing.describe_cpu()}")
    print("| Model | In | First step | Later step | Share |\n|---|---|---|---|---|")
    for name in options.names or MODELS:
        with TemporaryDirectory() as scratch:
            measure(name, Path(scratch), options)


if __name__ == "__main__":
    main()
