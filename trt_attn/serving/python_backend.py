"""What the models on Triton's Python backend share. It can be imported only inside that backend.

Tensors cross by DLPack alone: it carries bf16, and some builds of the backend corrupt numpy 2 arrays silently.
"""

import json
import locale
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import triton_python_backend_utils as triton
from torch import Tensor

from trt_attn.errors import InputError, TrtAttnError
from trt_attn.formats.repository import Deployment
from trt_attn.serving.metrics import ModelMetrics
from trt_attn.serving.process import LOG_PREFIX
from trt_attn.serving.stored import StoredVersion

log = logging.getLogger(__name__)


class _ToServerLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write = triton.Logger.log_warn if record.levelno >= logging.WARNING else triton.Logger.log_info
        write(LOG_PREFIX + self.format(record))


class Cancelled(TrtAttnError):
    """The client no longer wants the answer."""


Result = Mapping[str, Tensor] | Exception  # a request's outputs, or why it failed
_FAILURES = {  # The backend defines its error codes only after it has imported the model.
    InputError: ("invalid", "INVALID_ARG"),
    Cancelled: ("cancelled", "CANCELLED"),
    Exception: ("error", "INTERNAL"),
}


class Model:
    def __init__(self, arguments: dict[str, str], stored: StoredVersion) -> None:
        logger = logging.getLogger("trt_attn")
        logger.handlers = [_ToServerLog()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        # The backend starts Python in the C locale. This makes text files UTF-8. Paths are relative, and so ASCII.
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        self.deployment = Deployment.read(stored.weights)
        self.place = torch.device("cpu")
        if torch.cuda.is_available():
            # A server that was built for another CUDA, or for none, calls every instance a CPU one.
            is_placed = arguments["model_instance_kind"] == "GPU"
            self.place = torch.device("cuda", int(arguments["model_instance_device_id"]) if is_placed else 0)
            torch.cuda.set_device(self.place)
        self.metrics = ModelMetrics(arguments["model_name"], arguments["model_version"])
        # Triton sends these first. They are not counted.
        self._warm_ups = len(json.loads(arguments["model_config"]).get("model_warmup", ()))

    def run(self, requests: list[Any]) -> list[Result]:
        raise NotImplementedError

    def log_failure(self, error: Exception) -> None:
        """Log an error that is not a `TrtAttnError`, and so may be a bug."""
        log.error("A request failed.", exc_info=error)

    def execute(self, requests: list[Any]) -> list[Any]:
        start = time.monotonic()
        results = self.run(requests)
        answers = [_answer(result) for result in results]
        for result, (outcome, _) in zip(results, answers, strict=True):
            if outcome == "error" and isinstance(result, TrtAttnError):
                log.error("A request failed: %s", result)
            elif isinstance(result, Exception) and not isinstance(result, TrtAttnError):
                self.log_failure(result)
        if self._warm_ups:
            self._warm_ups -= 1
        else:
            for outcome, _ in answers:
                self.metrics.record(outcome, time.monotonic() - start)
        return [response for _, response in answers]


def to_torch(tensor: Any) -> Tensor:
    """View a Triton tensor in PyTorch. The memory is Triton's, and lasts only as long as the request or response."""
    return torch.from_dlpack(tensor.to_dlpack())


def from_torch(tensors: Mapping[str, Tensor]) -> list[Any]:
    # Triton checks the strides even of axes of size 1, which only a fresh tensor is sure to have right.
    fresh = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x) for name, x in tensors.items()}
    return [triton.Tensor.from_dlpack(name, torch.to_dlpack(tensor)) for name, tensor in fresh.items()]


def inputs_of(request: Any) -> dict[str, Tensor]:
    return {tensor.name(): to_torch(tensor) for tensor in request.inputs()}


def to_bytes(tensor: Tensor | None) -> bytes:
    return b"" if tensor is None else tensor.numpy().tobytes()


def from_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _answer(result: Result) -> tuple[str, Any]:
    """The outcome, and Triton's response."""
    if not isinstance(result, Exception):
        return "success", triton.InferenceResponse(from_torch(result))
    outcome, code = next(failure for kind, failure in _FAILURES.items() if isinstance(result, kind))
    return outcome, triton.InferenceResponse(
        error=triton.TritonError(str(result) or type(result).__name__, getattr(triton.TritonError, code))
    )
