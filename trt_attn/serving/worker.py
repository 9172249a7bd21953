"""One version's whole pipeline in this process, put together as `load_pipeline` does. It needs no Triton."""

import logging
from collections.abc import Callable
from pathlib import Path

import diffusers
import torch
import transformers

from trt_attn.backends.gpu_plan import GpuPlan
from trt_attn.families import pipelines
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS
from trt_attn.formats.repository import PIPELINE, Deployment
from trt_attn.formats.tuning import Skipping
from trt_attn.runtime.pipeline import pipeline_around
from trt_attn.runtime.placement import place_pipeline
from trt_attn.serving import protocol, weights
from trt_attn.serving.embeddings import PromptCache
from trt_attn.serving.loras import DeployedLoras, EncoderLoras, parse_choice
from trt_attn.serving.video_generator import generator_class

log = logging.getLogger(__name__)


class Worker:
    """Runs one request at a time: `choose`, and then a call of `generator`."""

    def __init__(
        self, folder: Path, weights_folder: Path, device: torch.device, plan: GpuPlan, before_step: Callable[[], None]
    ) -> None:
        """Load `folder`, a version of `text_to_image`, around `weights_folder`, a version of `transformer`.

        `before_step` is called before each run of a transformer, and may raise to end the request.
        """
        self.deployment = deployment = Deployment.read(weights_folder)
        settings = protocol.pipeline_of(folder)
        torch.backends.cudnn.allow_tf32 = False  # It is on by default, and TF32 is not fp32.
        parts = {TRANSFORMER: weights.load_transformer(weights_folder, deployment, device, plan.weight_budget)}
        parts |= {name: weights.load_part(folder / PIPELINE / name, deployment, device) for name in settings.exported}
        kind = pipelines.pipeline_class(settings.class_name)
        with pipelines.no_progress_bars():
            self.pipe = pipeline_around(parts, kind, folder / PIPELINE, settings.variant, deployment.makes_video)
        self._transformers = [parts[name] for name in TRANSFORMERS if name in parts]
        self._loras = DeployedLoras(weights_folder, deployment.loras or (), deployment.second_loras)
        self._encoder_loras = EncoderLoras(self.pipe, folder, settings)
        for transformer in self._transformers:
            transformer.register_forward_pre_hook(lambda *_: before_step())
            if hasattr(transformer, "ignore_text_encoder_keys"):  # `EncoderLoras` has merged them.
                transformer.ignore_text_encoder_keys()
        place_pipeline(self.pipe, device, plan.text_encoders_on_host)
        self.generator = generator_class(settings.class_name).of_deployment(self.pipe, deployment, settings)
        self.prompts = PromptCache()
        for pipe in self.generator.pipelines:
            self.prompts.install(pipe)
        self.choose(b"", skips=True)
        self.generator.warm_up(on_gpu=device.type == "cuda")
        for library in (diffusers, transformers):  # Their messages may quote a prompt, as when CLIP truncates it.
            library.utils.logging.set_verbosity(logging.CRITICAL)
        log.info("Running the PyTorch parts of %s on %s.", settings.class_name, device)

    def choose(self, lora: bytes, skips: bool) -> None:
        """Set the next request's LoRAs, given as `NAME[:SCALE],...`, and whether it skips work as deployed.

        Raises InputError for LoRAs that this version lacks, or that do not fit together.
        """
        choice = parse_choice(lora, self._loras.names)
        for transformer, share in zip(self._transformers, self._loras.by_transformer(choice), strict=False):
            self._loras.apply(transformer, share)
        self.prompts.encoder_state = self._encoder_loras.apply(choice)
        for transformer in self._transformers:  # This also starts a new history, in case a request was cut short.
            (self.deployment.skipping if skips else Skipping()).apply(transformer)
