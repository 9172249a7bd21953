import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases import attention
from tests.gpu_check import supervisor
from tests.gpu_check.supervisor import supervise
from trt_attn.plugins.cuda import catalogue

pytestmark = pytest.mark.slow


def test_a_rehearsal_checks_and_times_every_variant(tmp_path):
    report = supervise("tests.gpu_check.rehearsal", tmp_path / "report.md", 1200)
    assert not report.error
    failed = [each for each in report.results if each.status not in ("passed", "timed", "skipped")]
    assert failed == [each for each in report.results if "fp16" in each.name] != []
    assert all("misrounded" in each.detail for each in failed)
    assert [each.name for each in report.results if each.status == "skipped"] == ["PyTorch cuDNN"] * 2 + ["_skip why"]

    timed = {each.kernel for each in report.results if each.seconds}
    for case in (attention(dim=128, precision=precision) for precision in ("bf16", "fp8", "int8", "fp32")):
        assert {each.name for each in catalogue.every_variant((case.op, case.specs), "sm_90a")} <= timed
    assert sum(name.startswith("norm_rope_attention") for name in filter(None, timed)) == 2
    assert sum("sparse" in name for name in filter(None, timed)) >= 4
    assert any("half96" in name for name in filter(None, timed))
    text = (tmp_path / "report.md").read_text()
    assert all(part in text for part in ("Interpreter (sm_90a)", "## Failures", "## First use", "first choice"))


def test_a_hang_a_fault_or_a_crash_loses_only_its_own_job(tmp_path, monkeypatch):
    order, send = [], supervisor._Worker.send
    monkeypatch.setattr(supervisor._Worker, "send", lambda self, index: (order.append(index), send(self, index)))
    report = supervise("tests.gpu_check.mishaps", tmp_path / "report.md", 600)
    statuses = ["passed", "failed", "passed", "hung", "skipped", "passed", "failed", "failed", "passed"]
    assert [each.status for each in report.results] == statuses
    assert order == [0, 1, 2, 3, 6, 7, 8, 5]
    first, _, after_wrong, *_, crash, last = (each.detail for each in report.results)
    assert first == after_wrong != last
    assert "status 7" in crash
    assert report.exit_status() == 1
    assert "- Mishaps, hang: hung, no result within 0.2 s" in (tmp_path / "report.md").read_text()


def test_when_time_runs_out_the_report_says_what_was_not_run(tmp_path, monkeypatch):
    send = supervisor._Worker.send

    def send_late(self, index):
        self._deadline *= index == 0
        send(self, index)

    monkeypatch.setattr(supervisor._Worker, "send", send_late)
    report = supervise("tests.gpu_check.mishaps", tmp_path / "report.md", 600)
    assert [each.status for each in report.results] == ["passed"] + ["not run"] * 8
    assert "8 not run, 1 passed" in (tmp_path / "report.md").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the whole check")
def test_without_a_gpu_it_exits_with_2_and_says_why(tmp_path):
    command = [sys.executable, "-m", "tests.gpu_check", "--report", tmp_path / "report.md"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode == 2
    assert "finds no NVIDIA GPU" in (tmp_path / "report.md").read_text()
