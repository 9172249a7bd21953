"""What the models on Triton's Python backend share. It can be imported only inside that backend.

Tensors cross by DLPack alone: it carries bf16, and some builds of the backend corrupt numpy 2 arrays silently.
"""

import json
import locale
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as triton
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.step import Step
from trt_attn.errors import InputError, TrtAttnError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.repository import BUNDLE, Deployment
from trt_attn.serving import gpu_memory
from trt_attn.serving.metrics import ModelMetrics
from trt_attn.serving.process import LOG_PREFIX

log = logging.getLogger(__name__)


class _ToServerLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write = triton.Logger.log_warn if record.levelno >= logging.WARNING else triton.Logger.log_info
        write(LOG_PREFIX + self.format(record))


class Stopping(TrtAttnError):
    """The server is shutting down, or this version is being replaced, so the client may try again."""


class Cancelled(TrtAttnError):
    """The client no longer wants the answer."""


Result = Mapping[str, Tensor] | Exception  # a request's outputs, or why it failed
_FAILURES = {  # The backend defines its error codes only after it has imported the model.
    InputError: ("invalid", "INVALID_ARG"),
    Cancelled: ("cancelled", "CANCELLED"),
    Stopping: ("unavailable", "UNAVAILABLE"),
    Exception: ("error", "INTERNAL"),
}


class Model:
    def initialize(self, arguments: dict[str, str]) -> None:
        logger = logging.getLogger("trt_attn")
        logger.handlers = [_ToServerLog()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        # The backend starts Python in the C locale. This makes text files UTF-8. Paths are relative, and so ASCII.
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        self.folder = Path(arguments["model_repository"], arguments["model_version"])
        self.deployment = Deployment.read(self.folder)
        self.limits = Limits.of_deployment(self.deployment.ranges, self.deployment.patch)
        # A server that was built for another CUDA, or for none, calls every instance a CPU one.
        on_gpu = arguments["model_instance_kind"] == "GPU" and torch.cuda.is_available()
        self.device = torch.device("cuda", int(arguments["model_instance_device_id"])) if on_gpu else None
        if self.device:
            torch.cuda.set_device(self.device)
        self.place = self.device or torch.device(*("cuda", 0) if torch.cuda.is_available() else ("cpu",))
        self.gpu_plan = gpu_memory.plan_on(self.place, self.deployment)
        self.config = json.loads(arguments["model_config"])
        self._metrics = ModelMetrics(arguments["model_name"], arguments["model_version"])
        self._warm_ups = len(self.config.get("model_warmup", ()))  # Triton sends them first. They are not counted.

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
                self._metrics.record(outcome, time.monotonic() - start)
        return [response for _, response in answers]

    def open_step(self, version: Path) -> Step:
        """Open the bundle in `version`, a folder of `transformer`."""
        from trt_attn.backends.choice import open_step  # This loads ONNX Runtime, which text_to_image seldom needs.

        bundle = Bundle.open(version / BUNDLE)
        budget = self.gpu_plan.weight_budget
        return open_step(bundle, self.deployment.runtime, self.runtime_device, self.deployment.cuda_graph, budget)

    @property
    def runtime_device(self) -> torch.device | None:
        return None if self.deployment.runtime == "ort-cpu" else self.device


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
