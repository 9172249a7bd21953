"""Sends TensorRT's messages to Python's logging, and keeps those that the builder and the runner read."""

import logging
from functools import cache
from typing import Any

log = logging.getLogger(__name__)


@cache
def logger_for(trt: Any) -> Any:
    """The single logger for a TensorRT module. TensorRT keeps the first logger it sees for the life of the process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []
            self.layers: list[str] = []  # the messages that list an engine's kernels

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif "LayerType: " in message:
                self.layers.append(message)
            # The parser warns of every int64 input, and the runner binds each in its own dtype.
            matters = severity == trt.ILogger.WARNING and "has Int64 binding" not in message
            log.log(logging.WARNING if matters else logging.DEBUG, "TensorRT: %s", message)

        @property
        def cause(self) -> str:
            """The first error: a plugin logs the real reason, and TensorRT then logs only that the plugin failed."""
            return self.errors[0] if self.errors else "it gave no reason."

    return Logger()
