"""Hands jobs to a worker process, and replaces it after a fault or a hang. It needs only the standard library.

A kernel that faults spoils its process's CUDA context for good, and one that hangs can only be killed.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from tests.gpu_check.report import BAD, Report, Result

MARK = "gpu-check: "  # It starts each message, since libraries and kernels print too.
_ROOT = Path(__file__).resolve().parents[2]
_PREPARE_SECONDS = 120  # to start a worker, or to compile a job's kernel and compute its reference


def supervise(plan, path, seconds):
    """Run the jobs of the module `plan` for at most `seconds`. The report at `path` is current after each one."""
    report, start = Report(), time.monotonic()

    def save():
        report.elapsed = time.monotonic() - start
        path.write_text(report.markdown())

    save()
    with tempfile.TemporaryDirectory() as folder:
        _link_package(Path(folder))
        worker = _Worker(plan, folder, deadline=start + seconds)
        try:
            _run_jobs(worker, report, save)
        except _OutOfTime:
            for each in report.results:
                if each.status == "not run":
                    each.detail = f"the {seconds:g} s were used up"
        finally:
            worker.stop()
            save()
    return report


def _run_jobs(worker, report, save):
    if (greeting := _started(worker, report)) is None:
        return
    report.machine, report.results = greeting["machine"], [Result(**job) for job in greeting["jobs"]]
    waiting, broken, hangs = list(enumerate(report.results)), set(), Counter()
    while waiting:
        # Variants of one file tend to hang together, so after a hang the other files go first.
        waiting.sort(key=lambda each: (hangs[each[1].source], each[0]))
        index, result = waiting.pop(0)
        if result.kernel in broken:
            result.status, result.detail = "skipped", "this kernel has already hung or faulted"
            continue
        if worker.process is None and _started(worker, report) is None:
            return
        try:
            worker.send(index)
            outcome = worker.receive(_PREPARE_SECONDS)
            if "limit" in outcome:
                outcome = worker.receive(outcome["limit"])
        except _Lost as lost:
            outcome = {"status": lost.status, "detail": str(lost), "spoiled": True}
        result.status, result.detail, result.seconds = outcome["status"], outcome["detail"], outcome.get("seconds")
        if outcome.get("spoiled"):
            worker.stop()
            if result.kernel:
                broken.add(result.kernel)
                hangs[result.source] += result.status == "hung"
        if result.status in BAD or result.seconds:
            print(f"{result.group}, {result.name}: {result.status}, {result.detail}", flush=True)
        save()


def _started(worker, report):
    try:
        return worker.start()
    except _Lost as lost:
        report.error = f"A worker could not start: {lost}"
        return None


def _link_package(folder):
    """Lay the working tree out as pip would, so that nothing has to be installed or built."""
    (folder / "trt_attn").mkdir()
    for source in (*(_ROOT / "trt_attn").iterdir(), _ROOT / "plugins", _ROOT / "exporter"):
        (folder / "trt_attn" / source.name).symlink_to(source)
    (folder / "tests").symlink_to(_ROOT / "tests")


class _OutOfTime(Exception):
    pass


class _Lost(Exception):
    def __init__(self, status, detail):
        super().__init__(detail)
        self.status = status


class _Worker:
    def __init__(self, plan, folder, deadline):
        self.process, self._plan, self._folder, self._deadline = None, plan, folder, deadline

    def start(self):
        paths = os.pathsep.join(filter(None, [self._folder, os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.gpu_check.worker", self._plan],
            env=os.environ | {"PYTHONPATH": paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # A self-check's process is killed with it.
        )
        self._messages, self._printed = queue.SimpleQueue(), deque(maxlen=1)
        threading.Thread(target=_read, args=(self.process.stdout, self._messages, self._printed), daemon=True).start()
        return self.receive(_PREPARE_SECONDS)

    def send(self, index):
        with suppress(BrokenPipeError):  # `receive` tells of that.
            os.write(self.process.stdin.fileno(), b"%d\n" % index)

    def receive(self, limit):
        if (left := self._deadline - time.monotonic()) <= 0:
            raise _OutOfTime
        try:
            message = self._messages.get(timeout=min(limit, left))
        except queue.Empty:
            raise _OutOfTime if left < limit else _Lost("hung", f"no result within {limit:g} s") from None
        if message is None:
            raise _Lost("failed", f"its process ended with status {self.stop()}. {''.join(self._printed)}".strip())
        return message

    def stop(self):
        """Returns the exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # The driver can hold a process that has been killed.
            process.wait(10)
        return process.returncode


def _read(pipe, messages, printed):
    with pipe:
        for raw in pipe:
            line = raw.decode(errors="replace").strip()
            if line.startswith(MARK):
                messages.put(json.loads(line.removeprefix(MARK)))
            elif line:
                printed.append(line)
    messages.put(None)
