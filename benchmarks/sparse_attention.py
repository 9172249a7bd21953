"""Sparse attention on the CPU, with its choice of blocks, beside our dense kernel and PyTorch's.

Usage: python -m benchmarks.sparse_attention [--tokens 16384] [--heads 2] [--sparsity 0.75] [--rounds 3] [--cpu-time]

The inputs are random, so neighbouring tiles share few of their blocks, which is the slow case.
It exits with 1 if the target is missed at the default length and sparsity.
"""

import argparse
import time
from functools import partial

import torch

import trt_attn
from trt_attn.backends.timing import Work, describe_cpu, median_seconds, wall_clock
from trt_attn.ops import SparseAttention

TOKENS, SPARSITY, TARGET = 16384, 0.75, 2.5


def cpu_clock(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--sparsity", type=float, default=SPARSITY)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, for a busy machine")
    options = parser.parse_args()

    qkv = torch.randn(3, 1, options.tokens, options.heads, 128, generator=torch.Generator().manual_seed(0)).unbind()
    by_head = [x.transpose(1, 2).contiguous() for x in qkv]
    runs = {
        "PyTorch SDPA": partial(torch.nn.functional.scaled_dot_product_attention, *by_head),
        "dense": partial(trt_attn.flash_attention, *qkv),
        "sparse": partial(trt_attn.flash_attention, *qkv, sparsity=options.sparsity),
    }
    seconds = median_seconds(runs, cpu_clock if options.cpu_time else wall_clock, options.rounds)
    share = SparseAttention().skipped_share([*qkv, torch.tensor([options.sparsity, 0, 0])])
    print(f"{describe_cpu()}; fp32, {options.tokens:,} tokens, {options.heads} heads of 128, {share:.1%} skipped")
    for name, duration in seconds.items():
        print(f"{name:13}{1e3 * duration:9.0f} ms{seconds['dense'] / duration:7.2f}x")
    if (options.tokens, options.sparsity) == (TOKENS, SPARSITY):
        is_met = seconds["dense"] / seconds["sparse"] >= TARGET
        print(f"The target of {TARGET}x is {'met' if is_met else 'MISSED'}.")
        raise SystemExit(not is_met)
