"""Tensor maps, bulk copies and clusters, in PTX from Triton and the CuTe DSL: right as it is, and caught if broken."""

import json
import lzma
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ptx import GlobalMemory, Program, TiledMap, Trap, bulk
from tests.ptx.tensors import as_bytes

FIXTURES = json.loads(lzma.decompress((Path(__file__).parent / "fixtures/tma.json.xz").read_bytes()))
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8e4nv": torch.float8_e4m3fn}


def tiled(address, tensor, box, swizzle=128):
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride()[-2::-1])
    return TiledMap(address, tensor.itemsize, tuple(tensor.shape[::-1]), strides, tuple(box), swizzle)


def integers(*shape):
    """Small enough for every sum to be exact, so any misplaced element shows."""
    return torch.randint(-2, 3, shape).double()


def batched_matmul(fixture, memory):
    """Ragged along every axis, so loads fill with zeros and the store is clipped."""
    a, b, dtype = integers(2, 50, 528), integers(2, 528, 48), DTYPES[fixture["dtype"]]
    out = torch.full((2, 50, 48), torch.nan, dtype=torch.bfloat16)
    tensors, values = [a.to(dtype), (b.mT.contiguous() if fixture["transposed"] else b).to(dtype), out], []
    for tensor, facts in zip(tensors, fixture["maps"], strict=True):
        address = (memory.output if tensor is out else memory.input)(as_bytes(tensor))
        values += [tiled(address, tensor, **facts), *map(np.int32, tensor.shape), *map(np.int64, tensor.stride())]
    return [*values, np.int32(528), np.uint64(0), np.uint64(0)], 2, 128, out, (a @ b).bfloat16()


def cluster_matmul(fixture, memory, blocks):
    a, b, out = integers(64 * blocks, 328).bfloat16(), integers(64, 328).bfloat16(), torch.zeros(64 * blocks, 64)
    maps = [tiled(memory.input(as_bytes(x)), x, (64, rows)) for x, rows in ((a, 64), (b, 64 // blocks))]
    return [*maps, np.uint64(memory.output(as_bytes(out))), np.uint8(0)], blocks, 160, out, a.float() @ b.float().T


def bulk_double(fixture, memory):
    x, out = torch.randn(32), torch.zeros(32)
    return [np.uint64(memory.input(as_bytes(x))), np.uint64(memory.output(as_bytes(out)))], 1, 32, out, 2 * x


def is_right(name, right=None, wrong=None, reverse=False):
    torch.manual_seed(0)
    fixture, memory, (kernel, *rest) = FIXTURES[name], GlobalMemory(), name.split("-")
    cluster = [int(rest[0])] if kernel == "cluster_matmul" else []
    values, blocks, threads, out, expected = globals()[kernel](fixture, memory, *cluster)
    ptx, count = re.subn(right, wrong, fixture["ptx"]) if right else (fixture["ptx"], 1)
    assert count
    Program(ptx, True, *cluster).launch(memory, values, blocks, threads, fixture["shared_bytes"], reverse=reverse)
    return torch.equal(out, expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", FIXTURES)
def test_kernel_gives_the_right_answer(name, reverse):
    assert is_right(name, reverse=reverse)


@pytest.mark.parametrize("name", ["batched_matmul-bf16-64-False", "cluster_matmul-2"])
def test_the_fixtures_expose_a_misread_swizzle(monkeypatch, name):
    right = bulk.swizzled
    monkeypatch.setattr(bulk, "swizzled", lambda addresses, span: right(addresses, span // 2))
    assert not is_right(name)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("name", "right", "wrong", "trap"),
    [
        ("cluster_matmul-2", r", 16384;\n\s*mbarrier", ", 16400; mbarrier", "transaction counts of .16"),
        ("cluster_matmul-2", r", 16384;\n\s*mbarrier", ", 8192; mbarrier", "missing wait|transaction counts"),
        ("cluster_matmul-2", r"fence.mbarrier_init\S*", "", "missing barrier"),
        ("cluster_matmul-2", r"(mov.b16\s+%rs1), 3", r"\1, 1", "transaction counts"),
        ("cluster_matmul-2", r"(mov.b16\s+%rs1), 3", r"\1, 7", "has no block 2"),
        ("cluster_matmul-2", r"mbarrier.try_wait.*%r75.*", "setp.eq.u32 P1, 0, 0;", "exited while its peer"),
        ("bulk_double", r"fence.proxy.async\S*", "", "missing fence.proxy.async"),
        ("bulk_double", r"cp.async.bulk.wait_group.*", "", "missing wait"),
    ],
)
def test_a_broken_protocol_traps(name, right, wrong, trap, reverse):
    with pytest.raises(Trap, match=trap):
        is_right(name, right, wrong, reverse)


@pytest.mark.parametrize(
    "change",
    [{"address": 8}, {"strides": (136,)}, {"box": (64, 257)}, {"box": (128, 8)}, {"box": (4, 8)}, {"strides": ()}],
)
def test_a_map_that_the_driver_would_refuse_traps(change):
    good = TiledMap(0, 2, (64, 64), (128,), (64, 64), 128)
    with pytest.raises(Trap, match="a tensor map needs"):
        replace(good, **change)
