"""The model `text_to_image` on Triton's Python backend. Every repository's model.py imports it from here.

It turns Triton's requests into calls of a `Worker`, which holds the whole pipeline.
"""

import json
import logging
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats.repository import TRANSFORMER
from trt_attn.serving import encoding, failures, gpu_memory, protocol, python_backend, spool, video_spool
from trt_attn.serving.python_backend import Result
from trt_attn.serving.stored import StoredVersion
from trt_attn.serving.uploads import MAX_IMAGES
from trt_attn.serving.video_generator import VideoGenerator
from trt_attn.serving.worker import Worker

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._stored = StoredVersion(arguments, TRANSFORMER)
        self._model = PipelineModel(arguments, self._stored)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._model.execute(requests)

    def finalize(self) -> None:
        self._stored.close()


class PipelineModel(python_backend.Model):
    def __init__(self, arguments: dict[str, str], stored: StoredVersion) -> None:
        super().__init__(arguments, stored)
        self.version = int(stored.weights.name)
        self.request: Any = None
        plan = gpu_memory.plan_on(self.place, self.deployment)
        self.worker = Worker(stored.own, stored.weights, self.place, plan, self._before_step)

    def run(self, requests: list[Any]) -> list[Result]:
        results: list[Result] = []
        for self.request in requests:
            parameters = json.loads(self.request.parameters() or "{}")
            try:
                self._stop_if_cancelled()
                results.append(self._answer(self.request, parameters))
            except Exception as error:
                is_unwanted = self.request.is_cancelled() or spool.is_withdrawn(parameters)
                results.append(python_backend.Cancelled() if is_unwanted else error)
        return results

    def log_failure(self, error: Exception) -> None:
        """Only the client gets the error's message, which may quote its prompt."""
        log.error("A request failed with %s", failures.without_message(error))

    def _answer(self, request: Any, parameters: dict[str, Any]) -> Result:
        inputs = python_backend.inputs_of(request)
        if folder := spool.named(parameters, spool.VIDEO):
            return self._make_video(folder)
        quality = python_backend.to_bytes(inputs.pop("quality", None))
        if quality not in (b"", protocol.HIGH_QUALITY):
            raise InputError(f"quality is {quality[:80]!r}; use high to skip no steps, or leave it out.")
        self.worker.choose(python_backend.to_bytes(inputs.pop("lora", None)), skips=not quality)
        return self._draw(inputs, parameters, request.requested_output_names())

    def _draw(self, inputs: dict[str, Tensor], parameters: dict[str, Any], outputs: list[str]) -> Result:
        images = _files(python_backend.to_bytes(inputs.pop("image", None)), inputs.pop("image_lengths", None))
        fields: dict[str, Any] = {
            name: python_backend.to_bytes(x) if x.dtype == torch.uint8 else x.item() for name, x in inputs.items()
        }
        if uploads := spool.named(parameters, spool.UPLOADS):
            images, fields["mask"] = spool.read(uploads)
        generator = self.worker.generator
        is_counted = parameters.get(protocol.CHECKED_VERSION) == self.version
        arguments, seed = generator.arguments_for(**fields, images=images, is_counted=is_counted)
        if previews := spool.named(parameters, spool.PREVIEWS):
            count = parameters[protocol.PREVIEW_COUNT]
            pixels = generator.generate(arguments, seed, count, partial(spool.write_preview, previews))
        else:
            pixels = generator.generate(arguments, seed)
        result = {"seed": torch.tensor([seed]), "version": torch.tensor([self.version])}
        if "pixels" in outputs and "png" not in outputs:  # A client that names no output is taken to want them all.
            return result | {"pixels": torch.from_numpy(pixels)}
        return result | {"png": python_backend.from_bytes(encoding.encode(pixels, "png"))}

    def _make_video(self, folder: Path) -> Result:
        """Make the video that is asked for in `folder`, and leave its frames and sound there."""
        if not isinstance(generator := self.worker.generator, VideoGenerator):
            raise InputError(f"Version {self.version} makes no videos.")

        def on_step(percent: int) -> None:
            self._stop_if_cancelled()
            video_spool.write_progress(folder, percent)

        request, reference = video_spool.read_request(folder)
        self.worker.choose(request.lora.encode(), request.skips_steps)
        video_spool.write_clip(folder, generator.make(request, reference, on_step))
        return {"version": torch.tensor([self.version])}

    def _before_step(self) -> None:
        if self.request is not None:  # The warm-up is not a request.
            self._stop_if_cancelled()
            self.metrics.count_step()

    def _stop_if_cancelled(self) -> None:
        if self.request.is_cancelled():
            raise python_backend.Cancelled


def _files(joined: bytes, lengths: Tensor | None) -> list[bytes]:
    if lengths is None:
        return [joined] if joined else []
    sizes = lengths[: MAX_IMAGES + 1].tolist()
    if len(sizes) > MAX_IMAGES or min(sizes, default=0) < 0 or sum(sizes) != len(joined):
        raise InputError(
            f"image_lengths is {sizes}; give up to {MAX_IMAGES} that add up to image's {len(joined)} bytes."
        )
    return [joined[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
