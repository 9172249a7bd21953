"""The model `text_to_image` on Triton's Python backend. Every repository's model.py imports it from here.

It runs the stock diffusers pipeline, and sends each step to the model `transformer`, whose weights so load only once.
With a step cache it runs the transformer itself. The cache is tens of megabytes a step, and Triton sends a request to
any instance, so `transformer` could neither be sent it nor keep it.
"""

import logging
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import triton_python_backend_utils as triton
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Signature
from trt_attn.backends.step import Step
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats import repository
from trt_attn.formats.repository import PIPELINE, TRANSFORMER, Deployment
from trt_attn.lora import text_encoder
from trt_attn.lora.text_encoder import TextEncoderLora
from trt_attn.models import PIPELINES, family_for
from trt_attn.models.pipelines import load_pipeline
from trt_attn.ops import dtypes
from trt_attn.runtime.transformer import Transformer
from trt_attn.serving import python_backend
from trt_attn.serving.image_generator import ImageGenerator
from trt_attn.serving.loras import DeployedLoras, parse_choice
from trt_attn.sizes import Size

log = logging.getLogger(__name__)


class _VersionUnloaded(Exception):
    """The version of `transformer` that an image was started on has been unloaded."""


class _RemoteRunner(Runner):
    def __init__(self, deployment: Deployment, folder: Path, device: torch.device) -> None:
        specs = deployment.inputs | {OUTPUT: deployment.output}
        specs |= {name: specs[name].model_copy(update={"dtype": deployment.dtype}) for name in deployment.sent_as_fp32}
        self.signature = Signature({name: specs[name] for name in deployment.inputs}, specs[OUTPUT])
        self.step = Step(f"Triton's {deployment.backend} backend", device, self.signature, self)
        self.wire, self.folder = deployment.inputs, folder
        self.lora: dict[str, Tensor] = {}  # the request's choice, which goes with each step
        self.version, self.version_limits = 0, Limits.of_deployment(deployment.ranges, deployment.patch)

    def begin(self) -> None:
        """Choose the newest ready version for all steps of an image. The last one used counts even if it is deleted."""
        known = sorted({*repository.versions(self.folder), self.version} - {0}, reverse=True)
        # Ask twice: Triton may swap versions after the new one answers "not ready" and before the old one is asked.
        if (version := next(filter(_ready, known * 2), None)) is None:
            raise RequirementError(f"No version of {TRANSFORMER} is ready. The server's log says why.")
        if version != self.version:  # Its limits may be narrower than those that this model was deployed with.
            deployment = Deployment.read(self.folder / str(version))
            self.version_limits = Limits.of_deployment(deployment.ranges, deployment.patch)
        self.version = version

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        dtype = dtypes.TORCH[self.signature.output.dtype]
        if not self.version:  # the warm-up
            return {OUTPUT: torch.zeros(self.signature.output.sized(self.signature.measure(feed)), dtype=dtype)}
        response = triton.InferenceRequest(
            model_name=TRANSFORMER,
            model_version=self.version,
            inputs=python_backend.from_torch(
                {name: x.to(dtypes.TORCH[self.wire[name].dtype]) for name, x in feed.items()} | self.lora
            ),
            requested_output_names=[OUTPUT],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            message = f"{TRANSFORMER} failed: {response.error().message()}"
            if response.error().message().startswith("lora "):
                raise InputError(response.error().message())
            raise RequirementError(message) if _ready(self.version) else _VersionUnloaded
        return {
            OUTPUT: python_backend.to_torch(triton.get_output_tensor_by_name(response, OUTPUT)).to(dtype, copy=True)
        }


def _ready(version: int) -> bool:
    try:
        return bool(triton.is_model_ready(TRANSFORMER, str(version)))
    except triton.TritonModelException as error:
        if "Server not ready" in str(error):
            raise python_backend.Stopping("The server is stopping. Send the request again.") from error
        raise


class TritonPythonModel(python_backend.Model):
    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        deployment, settings = self.deployment, self.deployment.pipeline
        if settings is None or settings.class_name not in PIPELINES:
            file = self.folder / repository.DEPLOYMENT
            raise InputError(f"{file} is damaged: pipeline.class is not one of {', '.join(PIPELINES)}. Deploy again.")
        device = self.device or torch.device(*("cuda", 0) if torch.cuda.is_available() else ("cpu",))
        torch.backends.cudnn.allow_tf32 = False  # It is on by default, and TF32 is not fp32.
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        versions, threshold = self.folder.parent.with_name(TRANSFORMER), deployment.settings.cache_threshold
        self.request: Any = None
        self.remote = None if threshold else _RemoteRunner(deployment, versions, device)
        step = self.remote.step if self.remote else self.open_step(versions / self.folder.name)
        self.step, self.loras = (
            step,
            None if self.remote else DeployedLoras(versions / self.folder.name, deployment.loras or ()),
        )
        transformer = Transformer(family_for(deployment.config), deployment.dtype, step)
        transformer.register_forward_pre_hook(self._stop_if_cancelled)
        if threshold:
            transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
        kind, dtype = getattr(diffusers, settings.class_name), dtypes.TORCH[deployment.dtype]
        pipe = load_pipeline(kind, self.folder / PIPELINE, transformer, dtype, settings.variant)
        for name in settings.loras:
            TextEncoderLora.read(repository.lora_file(self.folder, name), settings.class_name).load_into(pipe, name)
        self.always_on = {name: scale for name, scale in settings.loras.items() if scale is not None}
        self.pipe, self.max_steps = pipe.to(device), settings.max_steps
        # This also shows, at loading, whether the encoders and the VAE fit the graph.
        generator = ImageGenerator(self.pipe, self.limits, self.max_steps)
        size = generator.size if device.type == "cuda" else self.limits.nearest_size(Size(64, 64))
        generator.generate(*generator.arguments_for(b"", *size, steps=1))
        log.info("Running the text encoders and the VAE of %s on %s.", settings.class_name, device)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _begin(self, request: Any) -> Limits:
        """Returns the limits of the version that will make its image."""
        self.request = request
        self.pipe.transformer._reset_stateful_cache()  # The last request may have been cut short.
        if self.remote is None:
            return self.limits
        self.remote.begin()
        return self.remote.version_limits

    def _choose_loras(self, text: Tensor | None) -> None:
        """An instance makes one image at a time, and each step tells `transformer` its choice again."""
        choice = parse_choice(text, self.deployment.loras or ())
        text_encoder.activate(self.pipe, self.always_on | choice)
        if self.remote:
            self.remote.lora = {"lora": text} if choice and text is not None else {}
        elif self.loras:
            self.loras.apply(self.step, choice)

    def _stop_if_cancelled(self, *_: Any) -> None:
        if self.request is not None and self.request.is_cancelled():
            raise RequirementError("The client cancelled the request.")

    def _respond(self, request: Any) -> Any:
        try:
            inputs = python_backend.inputs_of(request)
            prompt = inputs.pop("prompt").numpy().tobytes()
            self._choose_loras(inputs.pop("lora", None))
            numbers: dict[str, Any] = {name: x.item() for name, x in inputs.items()}
            while True:
                generator = ImageGenerator(self.pipe, self._begin(request), self.max_steps)
                arguments, seed = generator.arguments_for(prompt, **numbers)
                try:
                    png = bytearray(generator.generate(arguments, seed))
                    return python_backend.response(
                        png=torch.frombuffer(png, dtype=torch.uint8), seed=torch.tensor([seed])
                    )
                except _VersionUnloaded:
                    log.info("Starting an image again, since %s has a new version.", TRANSFORMER)
        except Exception as error:
            return python_backend.error_response(error)
