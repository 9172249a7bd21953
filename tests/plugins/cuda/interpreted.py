"""Runs the production launch plan in the PTX interpreter."""

from functools import lru_cache

import numpy as np

from tests.cases import nan_outputs
from tests.ptx import GlobalMemory, Program
from tests.ptx.memory import untouched
from tests.ptx.tensors import arguments
from trt_attn.ops.dtypes import spec_of
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, steps

load = lru_cache(maxsize=4)(Program)


def variants(op, inputs, arch="sm_80", embedded=False):
    return plan(op, [spec_of(tensor) for tensor in inputs], Target.of(arch, embedded))


def interpret(op, inputs, variant=None, ptx=None, arch="sm_80", outputs=None, last_of=1, **options):
    """With `last_of` = n, only the last n-th of each grid runs."""
    variant = variant or variants(op, inputs, arch)[0]
    memory, outputs = GlobalMemory(), outputs or nan_outputs(op, inputs)
    sources, _, results = np.split(arguments(memory, inputs, [], outputs), [len(inputs)] * 2)

    def allocate(words):
        return np.uint64(memory.output(untouched(4 * words)))

    for kernel, (blocks, scalars, _), reads, writes in steps(
        variant, [x.shape for x in inputs], sources, results, allocate
    ):
        program = load(ptx if ptx and kernel is variant else compile_variant(kernel).ptx)
        values = [*reads, *map(np.int32, scalars), *writes]
        program.launch(
            memory,
            values,
            blocks,
            kernel.threads,
            kernel.shared_bytes,
            only=range(blocks - blocks // last_of, blocks),
            **options,
        )
    return outputs
