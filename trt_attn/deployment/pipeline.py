"""Which text encoders and VAE a new version's `text_to_image` runs, and whether it could serve with them."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from trt_attn.deployment.served import Served, ServedImages
from trt_attn.errors import InputError, TrtAttnError
from trt_attn.exporter.checkpoint import pipeline_files
from trt_attn.exporter.checkpoint.pipeline_files import NoPipeline, PipelineFiles
from trt_attn.families import pipeline_for
from trt_attn.families.pipelines import check_configs
from trt_attn.families.video import VIDEO_PIPELINES
from trt_attn.formats import migrations
from trt_attn.formats.bundle import AnyPath, Bundle, is_bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import TRANSFORMERS
from trt_attn.formats.engines import Engine
from trt_attn.formats.repository import PIPELINE, TEXT_TO_IMAGE, Deployment
from trt_attn.formats.tensor_files import read_header
from trt_attn.lora import text_encoder
from trt_attn.serving.refusals import FieldError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PipelineChoice:
    files: PipelineFiles | None = None  # what `text_to_image` will run
    named: bool = False  # by --pipeline, now or for an earlier version
    transformer_only: bool = False  # Any `files` are then the served version's.


def choose(bundle: Bundle, named: AnyPath | None, transformer_only: bool, served: Served | None) -> PipelineChoice:
    """Choose, in this order: what --pipeline names, the bundle's components, the last --pipeline, or the source's."""
    if transformer_only and named is not None:
        raise InputError(f"--pipeline is for {TEXT_TO_IMAGE}, which --transformer-only leaves out. Give only one.")
    has_components = ComponentIndex.in_folder(bundle.path) is not None
    if not bundle.manifest.is_transformer:
        if named is not None:
            raise InputError(f"--pipeline is for a diffusion transformer, and {bundle.path} is not one. Leave it out.")
        return PipelineChoice()
    if named is not None:
        if has_components and Path(named).expanduser().resolve() != bundle.path.resolve():
            log.warning("%s will run the parts in --pipeline, not the bundle's own components.", TEXT_TO_IMAGE)
        try:
            return PipelineChoice(_find(bundle, named), named=True)
        except NoPipeline as reason:
            raise InputError(f"--pipeline cannot serve {TEXT_TO_IMAGE}: {reason}.") from reason

    images = served.images if served else None
    if transformer_only or (served and served.deployment.transformer_only):
        if not transformer_only:
            log.info("Keeping the last version's --transformer-only; --pipeline ends that.")
        return PipelineChoice(_stored(bundle, images) if images else None, transformer_only=True)
    if served and images and not has_components and _was_named(bundle, served, images):
        log.info("Keeping the last version's --pipeline.")
        return PipelineChoice(_stored(bundle, images), named=True)
    try:
        return PipelineChoice(_find(bundle, bundle.path if has_components else None))
    except NoPipeline as reason:
        if images is None:
            log.warning("This version has no %s model: %s.", TEXT_TO_IMAGE, reason)
            return PipelineChoice()
    log.info("Keeping the last version's pipeline, since the bundle's source has none.")
    return PipelineChoice(_stored(bundle, images))


def _find(bundle: Bundle, named: AnyPath | None) -> PipelineFiles:
    files = pipeline_files.find(bundle, named, edits=True)
    if bundle.manifest.makes_video:
        _check_videos(bundle, files)
    if files.folder.resolve() != bundle.path.resolve():
        _check_foreign_components(bundle, files)
    return files


def _check_videos(bundle: Bundle, files: PipelineFiles) -> None:
    """Raises NoPipeline for a video pipeline that the server could not call."""
    if files.class_name not in VIDEO_PIPELINES:
        raise NoPipeline(f"{files.class_name} makes videos, and of those only {', '.join(VIDEO_PIPELINES)} are served")
    if bundle.manifest.source.config.get("pos_embed_seq_len"):
        raise NoPipeline("the model needs a first and a last frame, but a request has only one input_reference")
    second = TRANSFORMERS[1]
    if second not in files.exported and any(file.parts[0] == second for file in files.files):
        log.warning("%s will run in PyTorch, and skip no steps. To export it too, add --components %s.", second, second)


def _check_foreign_components(bundle: Bundle, files: PipelineFiles) -> None:
    """Raises InputError unless parts that were exported with another transformer would give this bundle's images."""
    remedy = "Export this bundle with --components, or give --pipeline a diffusers folder."
    dtype = bundle.manifest.options.dtype
    for name, part in files.exported.items():
        if (other := part.manifest.options.dtype) != dtype:
            raise InputError(f"{part.path} is {other}, but {bundle.path} is {dtype}. {remedy}")
        if name not in text_encoder.NAMES:
            continue
        owners = [bundle, Bundle.open(files.folder)] if is_bundle(files.folder) else [bundle]
        is_merged = any(lora.text_encoder_keys for owner in owners for lora in owner.manifest.source.loras)
        if is_merged or any(files.folder.parent.glob("loras/merged+*")):  # The second is for a repository's pipeline.
            raise InputError(f"{part.path} was not exported with this bundle's merged LoRAs. {remedy}")


def _stored(bundle: Bundle, images: ServedImages) -> PipelineFiles:
    try:
        return _find(bundle, images.folder / PIPELINE)
    except NoPipeline as reason:
        raise InputError(
            f"The served {TEXT_TO_IMAGE} cannot run this bundle: {reason}. Deploy to a new folder."
        ) from reason


def _was_named(bundle: Bundle, served: Served, images: ServedImages) -> bool:
    if images.pipeline.named is None:
        return migrations.pipeline_was_named(images.folder / PIPELINE, served.folder, bundle.source)
    return images.pipeline.named


def padded_text(
    bundle: Bundle,
    files: PipelineFiles,
    engine: Engine | None,
    longest_prompt: int,
    max_sequence_length: int | None,
    can_leave_out: bool,
) -> tuple[int, int]:
    """The shortest and the longest text that `text_to_image` sends. Raises InputError if the engine cannot take them.

    Most models attend to a prompt's padding, so shorter padding would give another image.
    """
    traits = pipeline_for(files.class_name)
    if max_sequence_length and max_sequence_length > traits.max_sequence_length:
        raise InputError(
            f"--max-sequence-length is {max_sequence_length}; use at most {traits.max_sequence_length} "
            f"for {files.class_name}."
        )
    shortest, longest = traits.padded_lengths(longest_prompt, max_sequence_length)
    if (
        not bundle.manifest.has_fixed_inputs
    ):  # How its pipeline pads may be unknown, and `Interface` checks its engines.
        return shortest, max_sequence_length or traits.max_sequence_length
    if engine is None:
        return shortest, longest
    low, _, high = engine.config.bounds["text_tokens"]
    if not low <= shortest <= high:
        build = (
            f"trt-attn build {shlex.quote(str(bundle.path))} --text-tokens {min(low, shortest)}..{max(high, longest)}"
        )
        remedies = [f"Run {build}"]
        if high < shortest:
            remedies.append(f"accept other images than diffusers' with --max-sequence-length {high}")
        if can_leave_out:
            remedies.append(f"leave {TEXT_TO_IMAGE} out with --transformer-only")
        raise InputError(
            f"{files.class_name} encodes a short prompt as {shortest} tokens, but the engine covers {low}..{high}. "
            f"{', or '.join(remedies)}."
        )
    return shortest, longest if longest <= high else high // shortest * shortest


def check_serves(files: PipelineFiles, deployment: Deployment) -> None:
    """Load all but the weights, as the server will, and check the weights' headers. Raises InputError if that fails."""
    from trt_attn.serving.video_generator import generator_class  # It imports diffusers, which is slow.

    assert deployment.pipeline is not None
    for name in files.files:
        if name.suffix == ".safetensors":
            read_header(files.path(name))
    with files.readable() as folder:
        try:
            check_configs(folder)
            generator = generator_class(files.class_name).without_weights(folder, deployment.pipeline, deployment)
        except FieldError:  # The files loaded, but the deployment's limits do not suit them.
            raise
        except TrtAttnError as error:
            cause = " ".join(str(error).split()).removeprefix(f"Cannot load {folder}: ")
            cause = cause.replace(str(folder), str(files.folder)).rstrip(".")
            if isinstance(error.__cause__, ImportError):  # such as torchvision, which the Dockerfile installs
                log.warning("The server will need a package that is missing here: %s.", cause)
                return
            raise InputError(f"diffusers cannot load {files.folder} ({cause}). Download it again.") from error
    if (guidance := deployment.settings.guidance) and guidance > 1 and not generator.traits.guided(generator.pipe):
        raise InputError(f"--guidance is {guidance:g}, but this model is distilled to take none. Give --guidance 1.")
    log.info(
        "A prompt may have %d tokens, and gets %d steps unless its request names others.",
        generator.longest_prompt,
        generator.steps,
    )
