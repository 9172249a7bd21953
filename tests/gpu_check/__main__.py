"""Checks and times every kernel variant on this GPU. Needs PyTorch, CuPy, onnx-ir and pytest, and no installation.

Exits with 1 if a job failed or hung, and with 2 if the jobs could not be started.
"""

import argparse
import signal
import sys
from pathlib import Path

from tests.gpu_check.supervisor import supervise

parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="by default %(default)s")
parser.add_argument("--seconds", type=float, default=450, help="when to stop; by default %(default)s")
options = parser.parse_args()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the worker is killed too.
try:
    report = supervise("tests.gpu_check.jobs", options.report, options.seconds)
except OSError as error:
    parser.error(str(error))
print(f"{report.summary()}\nThe report is in {options.report}.")
sys.exit(report.exit_status())
