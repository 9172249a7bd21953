import sys
from dataclasses import replace

import pytest
import torch

from tests.cases import attention
from tests.plugins.cuda.stand_ins import pretend_gpu
from trt_attn.plugins.cuda import compiler, selfcheck
from trt_attn.plugins.cuda.attention import Tuning
from trt_attn.tools import sweep


def test_it_ranks_what_fits_and_times_nothing_that_spills_or_fails(monkeypatch, capsys):
    """The kernels are really compiled. The clock is pretended: the smaller the cluster, the slower."""
    pretend_gpu(monkeypatch, "sm_90a")
    ran, real = [], compiler.compile_variant
    good, spilling, wrong = (
        [Tuning(128, 128, 2, 1), Tuning(128, 128, 2, 2)],
        Tuning(128, 64, 2, 1),
        Tuning(128, 64, 2, 2),
    )

    def compile_variant(variant):
        binary = real(variant)
        return replace(binary, log="8 bytes stack frame") if variant.name.endswith("64x2c1") else binary

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sweep, "import_extra", lambda *_: None)
    monkeypatch.setattr(compiler, "compile_variant", compile_variant)
    monkeypatch.setattr(selfcheck, "failure", lambda op, specs, x, gpu: "is wrong" if "x64x" in x.name else None)
    monkeypatch.setattr(sweep, "TUNINGS", [spilling, wrong, *good, Tuning(128, 160, 4, 1)])
    monkeypatch.setattr(sweep, "attention_inputs", lambda *_: attention(heads=24, dim=128).inputs())
    monkeypatch.setattr(sweep, "run_variant", lambda variant, *_: ran.append(variant))
    monkeypatch.setattr(sweep, "cuda_event_timer", lambda: lambda work: work() or 1e-3 / ran[-1].cluster)
    sweep.main(["--tokens", "4608"])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-4:]] == [
        "128 x 128 2 2 522 the default",
        "128 x 128 2 1 261",
        "128 x 64 2 1 spills 8 bytes",
        "128 x 64 2 2 is wrong",
    ]
    assert all("128x128" in variant.name for variant in ran)


@pytest.mark.parametrize(
    ("arch", "cuda_torch", "arguments", "message"),
    [
        ("sm_80", True, [], "needs a Hopper GPU"),
        ("sm_90a", True, ["--tokens", "0"], "positive"),
        ("sm_90a", False, [], "PyTorch has no CUDA"),
        ("sm_90a", True, [], "cupy-cuda13x"),
    ],
)
def test_what_is_missing_or_wrong_is_named_before_any_compile(
    monkeypatch, capsys, arch, cuda_torch, arguments, message
):
    pretend_gpu(monkeypatch, arch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda_torch)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(compiler, "compile_variant", None)
    with pytest.raises(SystemExit, match="2"):
        sweep.main(arguments)
    assert message in capsys.readouterr().err
