"""What the models on Triton's Python backend share. It can be imported only inside that backend.

Tensors cross by DLPack alone: it carries bf16, and some builds of the backend corrupt numpy 2 arrays silently.
"""

import locale
import logging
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
from trt_attn.serving.process import LOG_PREFIX

log = logging.getLogger(__name__)


class _ToServerLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write = triton.Logger.log_warn if record.levelno >= logging.WARNING else triton.Logger.log_info
        write(LOG_PREFIX + self.format(record))


class Model:
    def initialize(self, arguments: dict[str, str]) -> None:
        logger = logging.getLogger("trt_attn")
        logger.handlers, logger.propagate = [_ToServerLog()], False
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

    def open_step(self, version: Path) -> Step:
        """The bundle in that version of `transformer`."""
        from trt_attn.backends.choice import open_step  # It loads ONNX Runtime, which text_to_image seldom needs.

        device = None if self.deployment.runtime == "ort-cpu" else self.device
        return open_step(Bundle.open(version / BUNDLE), self.deployment.runtime, device, self.deployment.cuda_graph)


def to_torch(tensor: Any) -> Tensor:
    """It shares Triton's memory, which lasts only as long as the request or response."""
    return torch.from_dlpack(tensor.to_dlpack())


def from_torch(tensors: Mapping[str, Tensor]) -> list[Any]:
    # Triton checks the strides even of axes of size 1, which only a fresh tensor is sure to have right.
    fresh = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x) for name, x in tensors.items()}
    return [triton.Tensor.from_dlpack(name, torch.to_dlpack(tensor)) for name, tensor in fresh.items()]


def inputs_of(request: Any) -> dict[str, Tensor]:
    return {tensor.name(): to_torch(tensor) for tensor in request.inputs()}


def response(**outputs: Tensor) -> Any:
    return triton.InferenceResponse(from_torch(outputs))


class Stopping(TrtAttnError):
    """The server is shutting down, so the client may try another."""


def error_response(error: Exception) -> Any:
    if not isinstance(error, TrtAttnError):
        log.error("A request failed.", exc_info=error)
    codes: dict[type, Any] = {InputError: triton.TritonError.INVALID_ARG, Stopping: triton.TritonError.UNAVAILABLE}
    code = codes.get(type(error), triton.TritonError.INTERNAL)
    return triton.InferenceResponse(error=triton.TritonError(str(error) or type(error).__name__, code))
