"""The served version as the API knows it: enough to refuse a bad request without waiting for Triton."""

from typing import Any

from trt_attn.formats.bundle import Bundle
from trt_attn.formats.repository import BUNDLE, DEPLOYMENT, PIPELINE, TEXT_TO_IMAGE, TRANSFORMER, Deployment
from trt_attn.lora.inputs import LoraInputs
from trt_attn.serving.api.bodies import Body
from trt_attn.serving.api.fields import RequestFields
from trt_attn.serving.loras import DeployedLoras, parse_choice
from trt_attn.serving.protocol import HIGH_QUALITY, pipeline_of
from trt_attn.serving.refusals import blaming
from trt_attn.serving.rollout import Release
from trt_attn.serving.video_generator import VideoGenerator, generator_class


class ImageModel:
    def __init__(self, release: Release) -> None:
        """Loads the tokenizers and the LoRAs. Raises `TrtAttnError` if the version's files are damaged."""
        images = release.path(TEXT_TO_IMAGE)
        weights = release.path(TRANSFORMER)
        deployment = Deployment.read(weights)
        settings = pipeline_of(images)
        self.version = release.version
        self.names = [TEXT_TO_IMAGE, deployment.name or release.folder.name]
        self.created = int((weights / DEPLOYMENT).stat().st_mtime)
        self.max_queue: int = release.configs[TEXT_TO_IMAGE].dynamic_batching.default_queue_policy.max_queue_size

        self._generator = generator_class(settings.class_name).without_weights(images / PIPELINE, settings, deployment)
        self.videos = self._generator if isinstance(self._generator, VideoGenerator) else None
        self.needs_image = self._generator.traits.needs_image
        self.needs_mask = "mask_image" in self._generator.keywords
        self._loras = DeployedLoras(weights, deployment.loras or (), deployment.second_loras)
        self._lora_inputs = LoraInputs.of(Bundle.open(weights / BUNDLE).manifest) if deployment.loras else None

    def describe(self, name: str) -> dict[str, Any]:
        """The model's entry in OpenAI's list of models, plus what a client may ask of it."""
        generator = self._generator
        return {
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "trt-attn",
            "version": self.version,
            "pipeline": type(generator.pipe).__name__,
            "generations": self.videos.draws_images if self.videos else not self.needs_image,
            "edits": generator.edits,
            "inpainting": generator.inpaints,
            "size": generator.limits.options()["size"],
            "max_steps": generator.max_steps,
            "loras": list(self._loras.names),
            "videos": self.videos.describe() if self.videos else None,
        }

    def check(self, body: Body) -> tuple[dict[str, Any], dict[str, Any]]:
        """Triton's inputs, less the seed and files, and the pipeline's arguments. Raises FieldError as Triton would."""
        fields = body.fields
        inputs = fields.model_dump(include={"steps", "guidance", "true_cfg_scale", "strength"}, exclude_none=True)
        inputs.update(fields.sides(), prompt=_utf8(fields.prompt))
        if fields.negative_prompt:  # Forms and user interfaces send an empty one for none.
            inputs["negative_prompt"] = _utf8(fields.negative_prompt)
        with fields.under_clients_names():
            arguments, _ = self._generator.arguments_for(**inputs, images=body.images, mask=body.mask)
        if text := self.check_loras(fields):
            inputs["lora"] = text
        if fields.is_high_quality:
            inputs["quality"] = HIGH_QUALITY
        return inputs, arguments

    def check_loras(self, fields: RequestFields) -> bytes:
        """The request's LoRAs as the model takes them, or nothing if it chooses none. Raises FieldError."""
        with blaming("loras"):
            text = _utf8(fields.lora_text())
            choice = parse_choice(text, self._loras.names)
            for share in self._loras.by_transformer(choice):
                self._loras.check(self._lora_inputs, share)
        return text if choice else b""

    def usage(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's count of tokens, for `arguments` from `check`."""
        text, images, result = self._generator.tokens(arguments)
        return {
            "input_tokens": text + images,
            "input_tokens_details": {"text_tokens": text, "image_tokens": images},
            "output_tokens": result,
            "total_tokens": text + images + result,
        }

    def check_pixels(self, arguments: dict[str, Any]) -> None:
        """Decode the images in `arguments` from `check`, which may be slow. Raises FieldError for a damaged one."""
        for upload in arguments.get("image", ()):
            upload.check_pixels()
        if mask := arguments.get("mask_image"):
            mask.transparent_part()


def _utf8(text: str) -> bytes:
    """Half of a surrogate pair passes here, to be refused with its field's name."""
    return text.encode(errors="surrogatepass")
