"""Runs the jobs whose numbers arrive on standard input. Its argument is a module with a function `plan`."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from tests.gpu_check.supervisor import MARK


@dataclass(frozen=True)
class Job:
    """`prepare()` does the slow work that cannot hang, and gives a function that has `limit` seconds for the rest.

    That function returns the result's `status`, `detail` and perhaps `seconds`. An AssertionError is a wrong answer.
    """

    group: str
    name: str
    prepare: Callable[[], Callable[[], dict]]
    limit: float
    kernel: str | None = None
    source: str | None = None


def _tell(**message):
    os.write(sys.stdout.fileno(), f"\n{MARK}{json.dumps(message)}\n".encode())


def main(module):
    machine, jobs = import_module(module).plan()
    listed = [{key: getattr(job, key) for key in ("group", "name", "kernel", "source")} for job in jobs]
    _tell(machine=machine, jobs=listed)
    for line in sys.stdin:
        job = jobs[int(line)]
        try:
            run = job.prepare()
            _tell(limit=job.limit)
            _tell(**run())
        except AssertionError as error:
            _tell(status="failed", detail=str(error)[:500] or "an assertion failed")
        except Exception as error:
            _tell(status="failed", detail=f"{type(error).__name__}: {error}"[:500], spoiled=True)


if __name__ == "__main__":
    main(sys.argv[1])
