"""Jobs that go wrong in each way, for the supervisor's test."""

import os
import signal

from tests.gpu_check.worker import Job


def _fine():
    print("a library's chatter", end="", flush=True)
    return {"status": "passed", "detail": str(os.getpid())}


def _wrong():
    raise AssertionError("error 1e0")


def _fault():
    raise RuntimeError("an illegal memory access")


def plan():
    work = [
        ("first", _fine, "a", "mma.cu"),
        ("wrong", _wrong, "b", "mma.cu"),
        ("after a wrong answer", _fine, "b", "mma.cu"),
        ("hang", signal.pause, "c", "tma.cu"),
        ("the hung kernel again", signal.pause, "c", "tma.cu"),
        ("its sibling", _fine, "d", "tma.cu"),
        ("fault", _fault, "e", "mma.cu"),
        ("crash", lambda: os._exit(7), "f", "mma.cu"),
        ("last", _fine, "g", "mma.cu"),
    ]
    return "No GPU", [
        Job("Mishaps", name, lambda run=run: run, 0.2 if run is signal.pause else 60, kernel, source)
        for name, run, kernel, source in work
    ]
