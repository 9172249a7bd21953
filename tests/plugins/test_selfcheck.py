"""What the self-check launches and remembers. tests/plugins/driver runs the check itself."""

import math
import subprocess

import pytest

from tests.cases import attention, pair, rope
from trt_attn.ops.dtypes import spec_of
from trt_attn.plugins.cuda import device, selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target


@pytest.mark.parametrize("heads", [1, 2, 3, 5, 24])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "pair", "pair with text"])
def test_each_cluster_of_a_persistent_kernel_takes_at_least_three_tiles(kind, heads):
    if "pair" in kind:
        case = pair(rope(heads=heads, dim=64, text=1 if "text" in kind else None))
    else:
        case = attention(heads=heads, precision=kind)
    variant, sample = plan(case.op, case.specs, Target.of("sm_90a"))[0], case.op.sample_inputs(case.specs)
    batch, queries, _, _ = case.op.outputs(list(map(spec_of, sample)))[0].shape
    clusters = selfcheck.crowded_grid(variant, variant.launch([x.shape for x in sample]).blocks) // variant.cluster
    assert variant.persistent and queries >= 500
    assert batch * heads * math.ceil(queries / 256) >= 3 * clusters > 0


def test_a_gpu_that_is_slow_to_start_is_remembered_by_the_process_but_not_on_disk(monkeypatch, tmp_path, caplog):
    case, gpu, tried = rope(), device.Gpu(0, "Busy", "sm_80", (13, 0)), []
    variants = plan(case.op, case.specs, Target.of(gpu.arch))

    def check(op, specs, variant, gpu):
        tried.append(variant)
        if variant == variants[0]:
            raise subprocess.TimeoutExpired("trial", 120)

    monkeypatch.setenv("TRT_ATTN_CACHE", str(tmp_path))
    monkeypatch.setattr(selfcheck, "_check", check)
    for _layer in range(3):
        assert next(selfcheck.passing(case.op, case.specs, variants, gpu)) == variants[1]
    assert tried == variants[:2]
    assert "no result within" in caplog.text
    assert [path.name.split("-")[0] for path in tmp_path.glob("*.verdict")] == [variants[1].name]

    selfcheck.forget_verdicts()
    selfcheck.failure(case.op, case.specs, variants[0], gpu)
    assert tried[2:] == variants[:1]


def test_verdicts_are_remembered_when_the_cache_cannot_be_written(monkeypatch, tmp_path):
    case, gpu, tried = rope(), device.Gpu(0, "Read-only", "sm_80", (13, 0)), []
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRT_ATTN_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(selfcheck, "_check", lambda *_: tried.append(1))
    variant = plan(case.op, case.specs, Target.of(gpu.arch))[0]
    assert [selfcheck.failure(case.op, case.specs, variant, gpu) for _ in range(3)] == [None] * 3
    assert len(tried) == 1
