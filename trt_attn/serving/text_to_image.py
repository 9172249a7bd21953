"""The model `text_to_image` on Triton's Python backend. Every repository's model.py imports it from here.

It runs the stock diffusers pipeline, and sends each step to the model `transformer`, whose weights so load only once.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import triton_python_backend_utils as triton
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Runner
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature
from trt_attn.errors import RequirementError
from trt_attn.formats import repository
from trt_attn.formats.repository import PIPELINE, TRANSFORMER, Deployment
from trt_attn.models import family_for
from trt_attn.ops import dtypes
from trt_attn.runtime.transformer import Transformer
from trt_attn.serving import hosted
from trt_attn.serving.painter import Painter
from trt_attn.sizes import Size

log = logging.getLogger(__name__)


class _Replaced(Exception):
    """The version of `transformer` that an image was started on has been unloaded."""


class _Remote(Runner):
    def __init__(self, record: Deployment, folder: Path, device: torch.device) -> None:
        specs = record.inputs | {OUTPUT: record.output}
        specs |= {name: specs[name].model_copy(update={"dtype": record.dtype}) for name in record.widened}
        signature = Signature({name: specs[name] for name in record.inputs}, specs[OUTPUT])
        super().__init__(f"Triton's {record.backend} backend", signature, device)
        self.wire, self.folder = record.inputs, folder
        self.version, self.covered = 0, Limits.of_deployment(record.ranges, record.patch)
        self.request: Any = None  # None during the warm-up

    def begin(self, request: Any) -> None:
        """All steps of an image go to one version. One whose folder is gone may still be the one that is loaded."""
        known = sorted({*repository.versions(self.folder), self.version} - {0}, reverse=True)
        # Twice, since the swap may fall between the question about the new version and that about the old.
        if (version := next(filter(_ready, known * 2), None)) is None:
            raise RequirementError(f"No version of {TRANSFORMER} is ready. The server's log says why.")
        if version != self.version:  # Its limits may be narrower than those that this model was deployed with.
            record = Deployment.read(self.folder / str(version))
            self.covered = Limits.of_deployment(record.ranges, record.patch)
        self.request, self.version = request, version

    def _run(self, feed: Mapping[str, Tensor], dimensions: Dimensions) -> Tensor:
        dtype = dtypes.TORCH[self.signature.output.dtype]
        if self.request is None:
            return torch.zeros(self.signature.output.sized(dimensions), dtype=dtype)
        if self.request.is_cancelled():
            raise RequirementError("The client cancelled the request.")
        response = triton.InferenceRequest(
            model_name=TRANSFORMER,
            model_version=self.version,
            inputs=hosted.from_torch({name: x.to(dtypes.TORCH[self.wire[name].dtype]) for name, x in feed.items()}),
            requested_output_names=[OUTPUT],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            message = f"{TRANSFORMER} failed: {response.error().message()}"
            raise RequirementError(message) if _ready(self.version) else _Replaced
        return hosted.to_torch(triton.get_output_tensor_by_name(response, OUTPUT)).to(dtype, copy=True)


def _ready(version: int) -> bool:
    try:
        return bool(triton.is_model_ready(TRANSFORMER, str(version)))
    except triton.TritonModelException as error:
        if "Server not ready" in str(error):
            raise hosted.Stopping("The server is stopping. Send the request again.") from error
        raise


class TritonPythonModel(hosted.Model):
    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        record, settings = self.record, self.record.pipeline
        assert settings is not None
        device = self.device or torch.device(*("cuda", 0) if torch.cuda.is_available() else ("cpu",))
        torch.backends.cudnn.allow_tf32 = False  # It is on by default, and TF32 is not fp32.
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        self.remote = _Remote(record, self.folder.parent.with_name(TRANSFORMER), device)
        pipe = getattr(diffusers, settings.class_name).from_pretrained(
            self.folder / PIPELINE,
            transformer=Transformer(family_for(record.config), record.dtype, self.remote),
            dtype=dtypes.TORCH[record.dtype],
            variant=settings.variant,
            use_safetensors=True,
        )
        self.pipe, self.max_steps = pipe.to(device), settings.max_steps
        # This also shows, at loading, whether the encoders and the VAE fit the graph.
        painter = Painter(self.pipe, self.limits, self.max_steps)
        size = painter.size if device.type == "cuda" else self.limits.nearest_size(Size(64, 64))
        painter.paint(*painter.checked(b"", *size, steps=1))
        log.info("Running the text encoders and the VAE of %s on %s.", settings.class_name, device)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            inputs = hosted.inputs_of(request)
            prompt = inputs.pop("prompt").numpy().tobytes()
            numbers: dict[str, Any] = {name: x.item() for name, x in inputs.items()}
            while True:
                self.remote.begin(request)
                painter = Painter(self.pipe, self.remote.covered, self.max_steps)
                arguments, seed = painter.checked(prompt, **numbers)
                try:
                    png = bytearray(painter.paint(arguments, seed))
                    return hosted.answer(png=torch.frombuffer(png, dtype=torch.uint8), seed=torch.tensor([seed]))
                except _Replaced:
                    log.info("Starting an image again, since %s has a new version.", TRANSFORMER)
        except Exception as error:
            return hosted.failure(error)
