"""The tritonserver process: its log, and stopping it with all its children."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import psutil

from trt_attn.serving import STOP_SECONDS
from trt_attn.serving.binary import Binary

log = logging.getLogger(__name__)

LOG_PREFIX = "trt-attn: "  # of what our models write to the server's log
_ZOMBIE_SECONDS = 5
_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ +\d+ [\w.]+:\d+\] (.*)")
# Errors that only say that there is no GPU, or that Triton polled the empty folder of `Mirror.listing`.
_HARMLESS = re.compile(r"CudaDriverHelper|/(text_to_image|transformer)/config\.pbtxt: No such file")
# prctl(PR_SET_PDEATHSIG, SIGTERM), then exec: the server gets SIGTERM when its parent thread ends, however it ends.
_EXEC_WITH_PDEATHSIG = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class Process:
    def __init__(self, binary: Binary, flags: list[str], folder: Path) -> None:
        self._shm_prefix = f"trt_attn_{uuid.uuid4().hex[:12]}_"
        self._tail: deque[str] = deque(maxlen=5)  # the log's last lines, kept until the server serves
        self._errors: deque[str] = deque(maxlen=20)
        self._healthy_at = time.monotonic()  # when the server last had no dead child
        self._model_died = False
        self.serving = False  # Once True, a model that fails to load is a warning, since the old version goes on.
        flags = [*flags, f"--exit-timeout-secs={STOP_SECONDS}"]
        flags += [f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}"]
        started: Future[subprocess.Popen[str]] = Future()
        command = [sys.executable, "-I", "-S", "-c", _EXEC_WITH_PDEATHSIG, *binary.command, *flags]
        self._reader = threading.Thread(target=self._run, args=(command, binary, folder, started), daemon=True)
        self._reader.start()
        self._child = started.result()
        self.pid = self._child.pid

    def _run(self, command: list[str], binary: Binary, folder: Path, started: Future[subprocess.Popen[str]]) -> None:
        """Start the server and read its log. PDEATHSIG follows the parent thread, and this one outlives the server."""
        try:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env=binary.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(child)
        assert child.stdout is not None
        with child.stdout:
            for line in filter(None, map(str.rstrip, child.stdout)):
                self._read(line)

    def _read(self, line: str) -> None:
        log.debug("tritonserver: %s", line)
        match = _LINE.match(line)
        level, text = match.groups() if match else ("", line)
        with suppress(ValueError):
            text = json.loads(text) if text.startswith('"') else text
        self._tail.append(text)
        if level and text.startswith(LOG_PREFIX):
            log.log(logging.INFO if level == "I" else logging.WARNING, "%s", text.removeprefix(LOG_PREFIX))
        elif level == "E" and not _HARMLESS.search(text):
            text = text.partition("\n\nAt:")[0]
            self._errors.append(text)
            if self.serving:
                log.warning("Triton: %s", text)

    def start_serving(self) -> None:
        """From now on a library in a model may print a prompt, so `cause` quotes only Triton's own errors."""
        self.serving = True
        self._tail = deque(maxlen=0)

    def ended(self, within: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(within)
        return self._child.returncode is not None

    def has_dead_model(self) -> bool:
        """Whether a Python model's process has died. Triton then waits for ever, or says ready and fails requests."""
        with suppress(psutil.Error):
            if all(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process(self.pid).children()):
                self._healthy_at = time.monotonic()
        self._model_died = time.monotonic() - self._healthy_at > _ZOMBIE_SECONDS
        return self._model_died

    def cause(self) -> str:
        """Why the server ended. Call this after `stop`."""
        status = self._child.returncode
        if self._model_died:
            last_line = f". The log ends: {self._tail[-1]}" if self._tail else ""
            return f"a Python model's process died, perhaps for lack of memory{last_line}"
        if status < 0:
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            return f"it was killed by {signal.Signals(-status).name}{hint}"
        reasons = [text for text in self._errors if text.startswith("failed to load '")] or self._errors or self._tail
        return "; ".join(" ".join(text.split()) for text in dict.fromkeys(reasons)) or f"it exited with {status}"

    def stop(self, within: float) -> None:
        """Send SIGTERM, and SIGKILL after `within` seconds. A second Ctrl-C skips the wait."""
        try:
            if within > 0 and not self.ended():
                self._child.terminate()
                self.ended(within)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()
            self._reader.join(5)
            for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):  # A killed server leaves these behind.
                region.unlink(missing_ok=True)
