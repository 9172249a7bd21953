"""What the self-check remembers. tests/plugins/driver runs the check itself."""

import subprocess

from tests.cases import rope
from trt_attn.plugins.cuda import device, selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target


def test_a_timeout_is_remembered_by_the_process_but_not_on_disk(monkeypatch, tmp_path, caplog):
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
