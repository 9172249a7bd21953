"""Runs the production launch plan in the PTX interpreter."""

from functools import lru_cache

import numpy as np

from tests.cases import nan_outputs
from tests.ptx import GlobalMemory, Program, TiledMap
from tests.ptx.memory import untouched
from tests.ptx.tensors import arguments
from trt_attn.ops.dtypes import spec_of
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, steps

load = lru_cache(maxsize=16)(Program)


def variants(op, inputs, arch="sm_80", embedded=False):
    return plan(op, [spec_of(tensor) for tensor in inputs], Target.of(arch, embedded))


def first_of(file, op, inputs, arch="sm_90a"):
    """The preferred variant of that kernel."""
    return next(variant for variant in variants(op, inputs, arch) if variant.file == file)


def tiled(each, pointers):
    address = int(pointers[each.tensor]) + each.offset
    return TiledMap(address, each.element_bytes, each.sizes, each.strides, each.box, each.swizzle)


def interpret(
    op,
    inputs,
    variant=None,
    ptx=None,
    arch="sm_80",
    outputs=None,
    last_of=1,
    clusters=1,
    after_prepasses=None,
    **options,
):
    """A persistent grid has at most that many `clusters`. With `last_of` = n, only the last sample of n runs.

    `after_prepasses` is called with the bytes that each prepass wrote.
    """
    temporaries = []
    variant = variant or variants(op, inputs, arch)[0]
    memory, outputs = GlobalMemory(), outputs or nan_outputs(op, inputs)
    sources, _, results = np.split(arguments(memory, inputs, [], outputs), [len(inputs)] * 2)

    def allocate(words):
        temporaries.append(untouched(4 * words))
        return np.uint64(memory.output(temporaries[-1]))

    for kernel, (blocks, scalars, maps), reads, writes in steps(
        variant, [x.shape for x in inputs], sources, results, allocate
    ):
        if after_prepasses and kernel is variant:
            after_prepasses(temporaries)
        program = load(ptx if ptx and kernel is variant else compile_variant(kernel).ptx)
        values = [*reads, *map(np.int32, scalars), *writes, *(tiled(each, [*reads, *writes]) for each in maps)]
        if kernel.persistent and last_of == 1:
            blocks = min(blocks, clusters * kernel.cluster)
        only = range(blocks - blocks // last_of, blocks)
        program.launch(memory, values, blocks, kernel.threads, kernel.shared_bytes, only=only, **options)
    return outputs
