"""The model `text_to_image` on Triton's Python backend. Every repository's model.py imports it from here.

It runs the stock diffusers pipeline, and sends each step to the model `transformer`, whose weights so load only once.
With the first-block cache it runs the transformer itself. That cache is tens of megabytes a step, and Triton sends a
request to any instance, so `transformer` could neither be sent it nor keep it.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import diffusers
import torch
import transformers
import triton_python_backend_utils as triton
from torch import Tensor

import trt_attn
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Signature
from trt_attn.backends.step import Step
from trt_attn.errors import InputError, RequirementError
from trt_attn.families import family_for
from trt_attn.families.pipelines import load_pipeline
from trt_attn.formats import repository
from trt_attn.formats.repository import PIPELINE, TEXT_TO_IMAGE, TRANSFORMER, Deployment
from trt_attn.formats.tuning import Skipping
from trt_attn.ops import dtypes
from trt_attn.runtime.placement import place_pipeline
from trt_attn.runtime.transformer import Transformer
from trt_attn.serving import failures, protocol, python_backend, spool
from trt_attn.serving.image_generator import ImageGenerator
from trt_attn.serving.loras import DeployedLoras, EncoderLoras, parse_choice
from trt_attn.serving.python_backend import Result
from trt_attn.serving.uploads import MAX_IMAGES

log = logging.getLogger(__name__)


class _VersionUnloaded(Exception):
    """The version of `transformer` that an image was started on has been unloaded."""


class _RemoteRunner(Runner):
    def __init__(self, deployment: Deployment, device: torch.device, pause: Callable[[], None]) -> None:
        specs = deployment.inputs | deployment.outputs
        specs |= {name: specs[name].model_copy(update={"dtype": deployment.dtype}) for name in deployment.sent_as_fp32}
        self.signature = Signature({name: specs[name] for name in deployment.inputs}, specs[OUTPUT])
        self.step = Step(f"Triton's {deployment.backend} backend", device, self.signature, self)
        self.wire = deployment.inputs
        self.pause = pause
        self.lora: dict[str, Tensor] = {}  # the request's choice, which goes with each step
        self.version = 0  # for all steps of an image

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        dtype = dtypes.TORCH[self.signature.output.dtype]
        if not self.version:  # the warm-up
            return {OUTPUT: torch.zeros(self.signature.output.sized(self.signature.measure(feed)), dtype=dtype)}
        inputs = {name: x.to(dtypes.TORCH[self.wire[name].dtype]) for name, x in feed.items()} | self.lora
        while (response := self._send(inputs)).has_error():
            message = response.error().message()
            if message.startswith("lora "):
                raise InputError(message)
            if protocol.QUEUE_FULL not in message:
                raise RequirementError(f"{TRANSFORMER} failed: {message}") if _ready(self.version) else _VersionUnloaded
            self.pause()  # Other clients have filled that queue, but this image was accepted.
        return {
            OUTPUT: python_backend.to_torch(triton.get_output_tensor_by_name(response, OUTPUT)).to(dtype, copy=True)
        }

    def _send(self, inputs: dict[str, Tensor]) -> Any:
        return triton.InferenceRequest(
            model_name=TRANSFORMER,
            model_version=self.version,
            inputs=python_backend.from_torch(inputs),
            requested_output_names=[OUTPUT],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()


def _ready(version: int, model: str = TRANSFORMER) -> bool:
    try:
        return bool(triton.is_model_ready(model, str(version)))
    except triton.TritonModelException as error:
        if "Server not ready" in str(error):
            raise python_backend.Stopping("The server is stopping. Send the request again.") from error
        raise


class TritonPythonModel(python_backend.Model):
    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        deployment = self.deployment
        self.settings = settings = protocol.pipeline_of(self.folder)
        device = self.place
        torch.backends.cudnn.allow_tf32 = False  # It is on by default, and TF32 is not fp32.
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        self.versions = self.folder.parent.with_name(TRANSFORMER)
        threshold = deployment.cache_threshold
        self.skipping = Skipping(cache_threshold=threshold) if threshold else deployment.skipping
        self.request: Any = None
        self.version = int(self.folder.name)  # of the weights that this model last used
        self.remote = None if threshold else _RemoteRunner(deployment, device, self._pause)
        self.step = step = self.remote.step if self.remote else self.open_step(self.versions / self.folder.name)
        self.loras = None if self.remote else DeployedLoras(self.versions / self.folder.name, deployment.loras or ())
        transformer = Transformer(family_for(deployment.config), deployment.dtype, step)
        transformer.register_forward_pre_hook(self._stop_if_cancelled)
        self.skipping.apply(transformer)
        pipeline_class = getattr(diffusers, settings.class_name)
        dtype = dtypes.TORCH[deployment.dtype]
        folder = self.folder / PIPELINE
        runtime = "tensorrt" if deployment.backend == "tensorrt" else deployment.runtime
        load = partial(trt_attn.load, backend=runtime, device=self.runtime_device, cuda_graph=deployment.cuda_graph)
        exported = {name: load(folder / name) for name in settings.exported}
        pipe = load_pipeline(pipeline_class, folder, transformer, dtype, settings.variant, **exported)
        self.encoder_loras = EncoderLoras(pipe, self.folder, settings)
        place_pipeline(pipe, device, self.gpu_plan.text_encoders_on_host)
        self.pipe = pipe
        self.generator = ImageGenerator.of_deployment(self.pipe, deployment, settings)
        self.generator.warm_up(on_gpu=device.type == "cuda")
        for library in (diffusers, transformers):  # Their messages may quote a prompt, as when CLIP truncates it.
            library.utils.logging.set_verbosity(logging.CRITICAL)
        log.info("Running the PyTorch parts of %s on %s.", settings.class_name, device)

    def run(self, requests: list[Any]) -> list[Result]:
        results: list[Result] = []
        for self.request in requests:
            try:
                results.append(self._draw(python_backend.inputs_of(self.request)))
            except Exception as error:
                results.append(error)
        return results

    def log_failure(self, error: Exception) -> None:
        """Only the client gets the error's message, which may quote its prompt."""
        log.error("A request failed with %s", failures.without_message(error))

    def _draw(self, inputs: dict[str, Tensor]) -> Result:
        self._choose_loras(python_backend.to_bytes(inputs.pop("lora", None)))
        quality = python_backend.to_bytes(inputs.pop("quality", None))
        if quality not in (b"", protocol.HIGH_QUALITY):
            raise InputError(f"quality is {quality[:80]!r}; use high to skip no steps, or leave it out.")
        images = _files(python_backend.to_bytes(inputs.pop("image", None)), inputs.pop("image_lengths", None))
        fields: dict[str, Any] = {
            name: python_backend.to_bytes(x) if x.dtype == torch.uint8 else x.item() for name, x in inputs.items()
        }
        if spooled := spool.read(self.request.parameters()):
            images, fields["mask"] = spooled
        while True:
            self._begin()
            # This also starts a new history, in case the last request was cut short.
            (Skipping() if quality else self.skipping).apply(self.pipe.transformer)
            arguments, seed = self.generator.arguments_for(**fields, images=images)
            try:
                png = python_backend.from_bytes(self.generator.generate(arguments, seed))
                return {"png": png, "seed": torch.tensor([seed]), "version": torch.tensor([self.version])}
            except _VersionUnloaded:
                log.info("Starting an image again, since %s has a new version.", TRANSFORMER)

    def _begin(self) -> None:
        self._stop_if_cancelled()
        if self.remote is None:
            return
        self.version = self._own_version() if protocol.SAME_VERSION in self.config["parameters"] else self._newest()
        if self.version != self.remote.version:  # That version may have other limits than this model's own.
            deployment = Deployment.read(self.versions / str(self.version))
            self.generator = ImageGenerator.of_deployment(self.pipe, deployment, self.settings)
            self.skipping = Skipping(forecast=deployment.skipping.forecast)  # The first-block cache needs the weights.
            self.remote.version = self.version

    def _own_version(self) -> int:
        """Wait for the `transformer` of this model's own version, which `serve` unloads only after this model."""
        while not _ready(self.version):
            if not _ready(self.version, TEXT_TO_IMAGE):
                raise python_backend.Stopping(f"Version {self.version} has been replaced. Send the request again.")
            self._pause()
        return self.version

    def _newest(self) -> int:
        """The newest ready version of `transformer`, for a tritonserver that swaps each model by itself.

        The version last used counts even if its folder has been deleted.
        """
        known = sorted({*repository.versions(self.versions), self.version}, reverse=True)
        # Ask twice: Triton may swap versions after the new one answers "not ready" and before the old one is asked.
        if (version := next(filter(_ready, known * 2), None)) is None:
            raise RequirementError(f"No version of {TRANSFORMER} is ready. The server's log says why.")
        return version

    def _choose_loras(self, text: bytes) -> None:
        """An instance makes one image at a time, and each step tells `transformer` its choice again."""
        choice = parse_choice(text, self.deployment.loras or ())
        self.encoder_loras.apply(choice)
        if self.remote:
            self.remote.lora = {"lora": python_backend.from_bytes(text)} if choice else {}
        elif self.loras:
            self.loras.apply(self.step, choice)

    def _pause(self) -> None:
        self._stop_if_cancelled()
        time.sleep(0.01)

    def _stop_if_cancelled(self, *_: Any) -> None:
        if self.request is not None and self.request.is_cancelled():
            raise python_backend.Cancelled("The client cancelled the request.")


def _files(joined: bytes, lengths: Tensor | None) -> list[bytes]:
    if lengths is None:
        return [joined] if joined else []
    sizes = lengths[: MAX_IMAGES + 1].tolist()
    if len(sizes) > MAX_IMAGES or min(sizes, default=0) < 0 or sum(sizes) != len(joined):
        raise InputError(
            f"image_lengths is {sizes}; give up to {MAX_IMAGES} that add up to image's {len(joined)} bytes."
        )
    return [joined[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
