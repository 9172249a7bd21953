"""The interpreter runs PTX from an independent compiler, and gets the answers that PyTorch does."""

import json
import lzma
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cases import attention as attention_case
from tests.ptx import GlobalMemory, Program, tensor
from tests.ptx.parser import parse
from tests.ptx.tensors import arguments
from tests.ptx.test_tma import FIXTURES as TMA_FIXTURES
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


FIXTURES = json.loads(lzma.decompress((Path(__file__).parent / "fixtures/kernels.json.xz").read_bytes()))
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8e4nv": torch.float8_e4m3fn}


def rms_norm(dtype, BLOCK):
    x, weight = torch.randn(3, 784).to(dtype), torch.randn(784)
    exact = torch.nn.functional.rms_norm(x.double(), [784], weight.double(), 1e-6)
    return [x, weight], [784], 3, exact, dtype, max(torch.finfo(dtype).eps / 2, 1e-6)


def matmul(dtype, M, N, K, TRANSPOSED):
    depth = 4 * K + 16
    # Small integers make every sum exact, even in TF32 or truncated, so any misplaced element shows.
    a, b = (torch.randint(-4, 5, shape).double() for shape in ((M, depth), (depth, N)))
    return [a.to(dtype), (b.T.contiguous() if TRANSPOSED else b).to(dtype)], [depth], 1, a @ b, torch.float32, 0


def attention(dtype, M, N, D):
    q, k, v = (torch.randn(2 * M, D) / 8).to(dtype), torch.randn(208, D).to(dtype), torch.randn(208, D).to(dtype)
    exact = (q.double() @ k.double().T).softmax(-1) @ v.double()
    return [q, k, v], [208], 2, exact, dtype, torch.finfo(dtype).eps / 2


def chain(dtype, M, N, K):
    a, b, c = (torch.randint(-1, 2, shape).double() for shape in ((M, K), (N, K), (K, N)))
    return [x.to(dtype) for x in (a, b, c)], [], 1, (a @ b.T).to(dtype).double() @ c.T, torch.float32, 0


def pipeline(dtype, SIZE):
    x = torch.randint(-99, 100, (7, SIZE)).double()
    return [x.to(dtype)], [7], 1, 2.0 ** torch.arange(6, -1, -1).double() @ x, dtype, 0


def error_and_limit(name, reverse=False):
    torch.manual_seed(0)
    fixture, memory = FIXTURES[name], GlobalMemory()
    case = globals()[fixture["kernel"]](DTYPES[fixture["dtype"]], **fixture["constants"])
    inputs, scalars, blocks, exact, dtype, limit = case
    out = torch.full(exact.shape, torch.nan).to(dtype)
    scratch = [np.uint64(0)] * 2  # Triton appends two pointers that these kernels do not use.
    values = arguments(memory, inputs, scalars, [out]) + scratch
    # Triton puts no proxy fence between cp.async and wgmma. The PTX manual asks for one, so our kernels are held to it.
    program = Program(fixture["ptx"], require_proxy_fences=False)
    program.launch(memory, values, blocks, fixture["threads"], fixture["shared_bytes"], reverse=reverse)
    return ((out.double() - exact).norm() / exact.norm()).item(), limit


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", FIXTURES)
def test_triton_kernel_gives_the_right_answer(name, reverse):
    error, limit = error_and_limit(name, reverse)
    assert error <= limit


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_the_fixtures_cover_our_kernels_layouts_and_asynchronous_instructions(arch):
    def forms(ptx):
        """A wgmma's form has where its left operand is, and its transposes, but not its width."""
        for each in parse(ptx).instructions:
            if each.opcode.startswith("wgmma.mma"):
                yield re.sub(r"n\d+k", "k", each.opcode), isinstance(each.operands[1], list), *each.operands[4:]
            elif re.match(
                r"w?g?mma|(ld|st)matrix|elect|mapa|barrier.cluster|cp\.async|mbarrier|fence|setmaxnreg", each.opcode
            ):
                yield re.sub(r"::cta|\.\dd|\.tile|\.L2::cache_hint", "", each.opcode)

    cases = [attention_case(dtype, precision=each) for dtype in ("bf16", "fp16", "fp32") for each in (None, "fp8")]
    kernels = [plan(case.op, case.specs, Target.of(arch, aot))[0] for aot in (False, True) for case in cases]
    ours = {form for kernel in kernels for form in forms(compile_variant(kernel).ptx)}
    assert len(ours) > 5
    assert not ours - {form for fixture in (FIXTURES | TMA_FIXTURES).values() for form in forms(fixture["ptx"])}


@pytest.mark.parametrize(("layout", "registers"), [("left_order", 4), ("right_order", 2)])
def test_the_fixtures_expose_a_misread_fragment_layout(monkeypatch, layout, registers):
    order = getattr(tensor, layout)(16)
    last_register_first = np.arange(order.size).reshape(registers, -1)[::-1]
    monkeypatch.setattr(tensor, layout, lambda _: last_register_first.take(order))
    error, _ = error_and_limit("matmul-sm_80-bf16-64-128-64-False")
    assert error > 0.5
