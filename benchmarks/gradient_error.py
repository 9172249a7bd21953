"""The error of attention's gradients against float64, beside that of PyTorch's own backward pass on the CPU.

Usage: python -m benchmarks.gradient_error

The CUDA kernels of both passes run in the tests' interpreter.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from tests.cases import Case, attention
from tests.gradients import backward_node, errors, gradients, incoming
from tests.plugins.cuda.interpreted import interpret
from trt_attn.ops.backward import AttentionDelta


def interpreted(arch: str, case: Case) -> list[Tensor]:
    inputs, (d_out,) = case.inputs(), incoming(case)
    out, lse = interpret(replace(case.op, partial=1), inputs, arch=arch)
    (delta,) = interpret(AttentionDelta(), [out, d_out], arch=arch)
    return interpret(backward_node(case)[0], [*inputs, d_out, lse, delta], arch=arch)


if __name__ == "__main__":
    kernels = {"CPU": gradients, "sm_80": partial(interpreted, "sm_80"), "sm_90a": partial(interpreted, "sm_90a")}
    print("Error as a multiple of PyTorch's, for dQ, dK and dV; 128 tokens and a head of 128.")
    for dtype in ("bf16", "fp16", "fp32"):
        for skewed in (False, True):
            case = attention(dtype, queries=128, keys=128, dim=128, skewed=skewed)
            for name, run in kernels.items():
                if (dtype, name) != ("fp32", "sm_90a"):  # It runs sm_80's kernels.
                    found = errors(case, run(case))
                    ratios = ", ".join(f"{ours / theirs:.2f}" for ours, theirs, _ in found)
                    worst = max(ours for ours, *_ in found)
                    print(f"{dtype} {'skewed' if skewed else 'normal'} {name:6}  {ratios}  (at most {worst:.1e})")
