"""The error of merging partials, and each rank's memory, beside diffusers' ring attention. Runs on the CPU, on gloo.

Usage: python benchmarks/context_parallel.py [--tokens 4608] [--heads 4] [--ranks 1 2 3 4 8]

The ranks are processes on this machine. It exits with status 1 if our error is over 1.05 times that of one device.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trt_attn import attention_merge, flash_attention
from trt_attn.ops import FlashAttention
from trt_attn.ops.accuracy import relative_error
from trt_attn.parallel import Split, ring_attention

TARGET, HEAD_DIM = 1.05, 128
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def inputs(queries: int, keys: int, heads: int, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, tokens, heads, HEAD_DIM, generator=generator).to(dtype) for tokens in (queries, keys, keys)]


def table(*rows: list[Any]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|")
    print()


def merged(partials: list[tuple[Tensor, Tensor]], each: torch.dtype, running: torch.dtype) -> Tensor:
    """Two at a time, as a ring does, with each partial and the running result rounded to those dtypes."""
    (out, lse), *rest = [(out.to(each).float(), lse) for out, lse in partials]
    for pair in rest:
        out, lse = attention_merge([(out.to(running).float(), lse), pair], partial=True)
    return out


def error_by_partials(counts: tuple[int, ...] = (2, 4, 8, 16, 32, 64)) -> float:
    rows, worst = [], 0.0
    for name, dtype in DTYPES.items():
        q, k, v = inputs(256, 16896, 2, dtype)
        (exact,) = FlashAttention().reference([q, k, v])
        whole = relative_error(flash_attention(q, k, v), exact)
        cuts = [zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True) for count in counts]
        partials = [[flash_attention(q, *piece, partial=True) for piece in pieces] for pieces in cuts]
        ways = {
            "fp32 partials (ours)": (torch.float32, torch.float32),
            "16-bit partials, fp32 sum": (dtype, torch.float32),
            "16-bit partials and sum": (dtype, dtype),
        }
        for way, formats in ways.items():
            ratios = [relative_error(merged(each, *formats).to(dtype), exact) / whole for each in partials]
            worst = max(worst, *ratios) if "ours" in way else worst
            rows.append([name, f"{whole:.2e}", way, *(f"{ratio:.2f}" for ratio in ratios)])
    print("Error over that of one call, by the number of partials; 16,896 keys\n")
    table(["Inputs", "One call", "Merged from", *counts], *rows)
    return worst


def diffusers_ring() -> Callable[..., Tensor]:
    """Its own transfers and merge. It has no CPU kernel that gives a log-sum-exp, so it gets PyTorch's."""
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import TemplatedRingAttention
    from torch.distributed.device_mesh import init_device_mesh

    def kernel(_: Any, *arguments: Any, **__: Any) -> tuple[Tensor, Tensor]:
        qkv = (x.transpose(1, 2) for x in arguments[:3])
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*qkv)
        return out.transpose(1, 2), lse.transpose(1, 2)

    if (size := dist.get_world_size()) == 1:
        return lambda *qkv: kernel(None, *qkv)[0]
    config = ParallelConfig(ContextParallelConfig(ring_degree=size))
    mesh = init_device_mesh("cpu", (size, 1), mesh_dim_names=("ring", "ulysses"))
    config.setup(dist.get_rank(), size, torch.device("cpu"), mesh=mesh)
    return lambda *qkv: TemplatedRingAttention.apply(*qkv, None, 0.0, False, None, False, False, kernel, None, config)


def resident_kb(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(rank: int, size: int, tokens: int, heads: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store{size}", world_size=size, rank=rank)
    split, results = Split(tokens), {}
    own = [split.take(x, 1) for x in inputs(tokens, tokens, heads, torch.bfloat16)]
    for name, attend in {"ours": ring_attention, "diffusers": diffusers_ring()}.items():
        attend(*(x[:, :64] for x in own))  # Loads the code, which is not what is being measured.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_kb("VmRSS")
        out = attend(*own)
        peak = torch.tensor((resident_kb("VmHWM") - before) / 1024 + sum(x.nbytes for x in own) / 2**20)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        results[name] = peak.item(), relative_error(split.gather(out, 1), torch.load(f"{folder}/exact.pt"))
    if rank == 0:
        Path(folder, "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def by_ranks(sizes: list[int], tokens: int, heads: int) -> float:
    # A fixed threshold makes malloc return each freed tensor to the system, so the resident size follows the tensors.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "65536"}
    torch.multiprocessing.set_forkserver_preload(["trt_attn.parallel", "diffusers.models.attention_dispatch"])
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(*FlashAttention().reference(inputs(tokens, tokens, heads, torch.bfloat16)), f"{folder}/exact.pt")
        for size in sorted({1, *sizes}):
            start = partial(torch.multiprocessing.start_processes, nprocs=size, start_method="forkserver")
            start(measure, (size, tokens, heads, folder))
            results[size] = json.loads(Path(folder, "results.json").read_text())
    rows = []
    for name in ("ours", "diffusers"):
        rows.append([f"Peak MiB a rank, {name}", *(f"{each[name][0]:.1f}" for each in results.values())])
    for name in ("ours", "diffusers"):
        rows.append([f"Error, {name}", *(f"{each[name][1]:.2e}" for each in results.values())])
    print(f"By the number of ranks; bf16, {tokens:,} tokens, {heads} heads of {HEAD_DIM}\n")
    table(["Ranks", *results], *rows)
    return max(each["ours"][1] / results[1]["ours"][1] for each in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4608)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4, 8])
    arguments = parser.parse_args()
    if any(arguments.tokens % size for size in arguments.ranks):
        parser.error("diffusers' ring needs --tokens to be a multiple of each of --ranks")
    worst = max(error_by_partials(), by_ranks(arguments.ranks, arguments.tokens, arguments.heads))
    print(f"Our largest error is {worst:.4f} times that of one device; the target is {TARGET}.")
    sys.exit(worst > TARGET)


if __name__ == "__main__":
    main()
