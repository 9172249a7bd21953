"""From a bundle to a model repository for Triton Inference Server."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from trt_attn import staging
from trt_attn.deployment import configs, container, contents, wheel
from trt_attn.deployment.loras import NamedLoras, parse_names
from trt_attn.deployment.plan import Plan, make_plan
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import pipeline_files
from trt_attn.formats import repository
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.repository import CONFIG, TEXT_TO_IMAGE, TRANSFORMER, Deployment, Settings

log = logging.getLogger(__name__)


def deploy(
    bundle: AnyPath,
    output: AnyPath,
    *,
    backend: str | None = None,
    instances: int | None = None,
    size: str | int | None = None,
    batch: str | int | None = None,
    text_tokens: str | int | None = None,
    frames: str | int | None = None,
    max_steps: int | None = None,
    pipeline: AnyPath | None = None,
    transformer_only: bool = False,
    runtime: str | None = None,
    cuda_graph: bool | None = None,
    arch: str | Sequence[str] | None = None,
    cache_threshold: float | None = None,
    lora: NamedLoras | None = None,
    max_queue: int | None = None,
) -> Path:
    """Write the repository `output`, or add a version to it. Returns its folder.

    `backend` is `tensorrt`, `onnxruntime` or `python`. `size`, `batch`, `text_tokens` and `frames` are ranges, as for
    `build`, and limit what a request may ask. An option that is left out stays as it was in the last version.
    `lora` maps names to the files that requests may choose by them. `max_queue` is the most requests that may wait.
    docs/deploy.md describes the rest.

    Raises `TrtAttnError` if the bundle is damaged, if Triton could not load the version, or if its tensors differ from
    the last version's. The repository is then unchanged.
    """
    opened, folder = Bundle.open(bundle), Path(output).expanduser()
    previous = repository.check_destination(folder)
    if transformer_only and pipeline is not None:
        raise InputError("--pipeline is for text_to_image, which --transformer-only leaves out. Give only one.")
    archs = [arch] if isinstance(arch, str) else list(arch or ())
    ranges = {"size": size, "batch": batch, "text_tokens": text_tokens, "frames": frames}
    given: dict[str, Any] = {name: x if x is None or type(x) is int else str(x) for name, x in ranges.items()}
    given |= {"instances": instances, "max_steps": max_steps, "runtime": runtime, "cuda_graph": cuda_graph}
    given |= {"lora": None if lora is None else parse_names(lora), "max_queue": max_queue}
    # The plan checks them, and names the option.
    asked = Settings.model_construct(**given, arch=archs or None, cache_threshold=cache_threshold)
    if previous and (kept := {name: x for name, x in previous.settings.given().items() if name not in asked.given()}):
        log.info("Keeping the last version's %s.", _as_flags(kept))
    with opened.unchanged():
        parts = None if transformer_only else _text_to_image_parts(opened, pipeline)
        plan = make_plan(opened, backend, parts, asked, previous)
    _check_compatible(previous, plan.deployment, folder)

    with repository.staged(folder) as scratch:
        with opened.unchanged():
            contents.write(plan, scratch)
        if plan.deployment.backend == "python" or plan.pipeline:
            wheel.write(scratch)
        with staging.locked(folder) if folder.is_dir() else nullcontext():
            # Another deploy may have finished.
            _check_compatible(repository.check_destination(folder), plan.deployment, folder)
            version = repository.next_version(folder)
            deployment = _with_history(plan.deployment, folder)
            deployment.write(scratch / TRANSFORMER)
            (scratch / TRANSFORMER / CONFIG).write_text(configs.transformer(plan, version))
            if plan.pipeline:
                deployment.write(scratch / TEXT_TO_IMAGE)
                (scratch / TEXT_TO_IMAGE / CONFIG).write_text(configs.text_to_image(plan))
            container.write_dockerfile(scratch, folder, deployment)
            repository.publish(scratch, folder, version)
    _log_summary(plan, previous, folder, version)
    return folder


def _served_images(folder: Path) -> int | None:
    """The version of `text_to_image` that a version without a pipeline keeps."""
    served = repository.served_version(folder)
    return repository.model_versions(folder, served).get(TEXT_TO_IMAGE) if served else None


def _with_history(deployment: Deployment, folder: Path) -> Deployment:
    kept = None if deployment.pipeline else _served_images(folder)
    return deployment.model_copy(update={"replaced": repository.served_version(folder), "text_to_image": kept})


def _as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        elif isinstance(value, dict):
            words += [f"--{option} {name}={each}" for name, each in value.items()] or [f"--{option} none"]
        else:
            words += [f"--{option} {each}" for each in (value if isinstance(value, list) else [value])]
    return " ".join(words)


def _text_to_image_parts(bundle: Bundle, named: AnyPath | None) -> pipeline_files.PipelineFiles | None:
    """The pipeline that was named, or else the one around the bundle's source, if it can make images."""
    if bundle.manifest.source.family is None:
        if named is not None:
            raise InputError(f"--pipeline is for a diffusion transformer, and {bundle.path} is not one. Leave it out.")
        return None
    try:
        if (family := bundle.manifest.family()).makes_video:
            raise pipeline_files.NoPipeline(f"{family.class_name} makes videos")
        return pipeline_files.find(bundle, named, edits=True)
    except pipeline_files.NoPipeline as reason:
        if named is not None:
            raise InputError(f"--pipeline cannot serve text_to_image: {reason}.") from reason
        log.warning("This version has no text_to_image model: %s.", reason)
        return None


def _check_compatible(previous: Deployment | None, deployment: Deployment, folder: Path) -> None:
    """All versions of a model share one config.pbtxt and the same clients, so their tensors must agree."""
    images = None if deployment.pipeline else _served_images(folder)
    if (deployment.pipeline or images) and deployment.output and (fewest := deployment.ranges["batch"][0]) > 1:
        raise InputError(f"{TEXT_TO_IMAGE} makes one image at a time, but the batch starts at {fewest}. Start it at 1.")
    kept = Deployment.read(folder / TEXT_TO_IMAGE / str(images)) if images else None
    if kept and kept.settings.cache_threshold:
        raise InputError(
            f"{TEXT_TO_IMAGE} in {folder} caches steps, so it runs its own version's weights and would not use these. "
            "Deploy this version with its pipeline."
        )
    if kept and (kept.loras, kept.pipeline and kept.pipeline.loras) not in ((None, {}), (deployment.loras, {})):
        raise InputError(
            f"{TEXT_TO_IMAGE} in {folder} was deployed for other LoRAs than this version's. "
            "Deploy this version with its pipeline."
        )
    if previous is None:
        return
    old, new = (
        {"the backend": each.backend, **each.inputs, "the output": each.output, "dynamic batching": each.batches}
        | {f"the output {name}": spec for name, spec in each.module_outputs.items()}
        for each in (previous, deployment)
    )
    for name in (name for name in old | new if old.get(name) != new.get(name)):
        raise InputError(
            f"In {folder}, {name} is {old.get(name, 'absent')}, but in this version it would be "
            f"{new.get(name, 'absent')}. Deploy to a new folder."
        )


def _log_summary(plan: Plan, previous: Deployment | None, folder: Path, version: int) -> None:
    deployment = plan.deployment
    models = f"{TRANSFORMER} on Triton's {deployment.backend} backend"
    log.info(
        "Wrote version %d to %s: %s.", version, folder, f"{models}, and {TEXT_TO_IMAGE}" if plan.pipeline else models
    )
    if deployment.module_outputs:
        log.info("It takes %s, and gives %s.", ", ".join(deployment.inputs), ", ".join(deployment.outputs))
    elif deployment.backend == "python" or plan.pipeline:
        limits = plan.limits.options() | (
            {"steps": f"1..{deployment.pipeline.max_steps}"} if deployment.pipeline else {}
        )
        log.info("Requests may have %s.", ", ".join(f"{name} {text}" for name, text in limits.items()))
    if deployment.loras:
        log.info("Requests may choose the LoRAs %s.", ", ".join(deployment.loras))
    if threshold := deployment.settings.cache_threshold:
        log.info(
            "%s skips steps at a threshold of %g, which changes its images. It holds the weights itself, and %s loads "
            "a second copy only if a client calls it.",
            *(TEXT_TO_IMAGE, threshold, TRANSFORMER),
        )
    if not plan.pipeline and (kept := _served_images(folder)):
        log.warning("%s keeps the files of version %d, and will call the new transformer.", TEXT_TO_IMAGE, kept)
    if deployment.tensorrt:
        log.info("The engine loads only in TensorRT %s, on %s.", deployment.tensorrt, deployment.gpu)
        built_for = (previous.tensorrt, previous.gpu) if previous and previous.tensorrt else None
        if built_for and built_for != (deployment.tensorrt, deployment.gpu):
            log.warning("The last one was for TensorRT %s on %s, so its server cannot load this.", *built_for)
    if deployment.backend == "tensorrt" and not f"{deployment.tensorrt}.".startswith(f"{container.TENSORRT}."):
        log.warning(
            "The container below has TensorRT %s, and cannot load it. Put in a release that has %s, or build again "
            "after: pip install 'tensorrt-cu13==%s.*'",
            *(container.TENSORRT, deployment.tensorrt, container.TENSORRT),
        )
    if flags := repository.plugin_flags(folder, str(folder.resolve())):
        log.info("Triton must be started with the plugin library:\n  %s", shlex.join(flags))
    log.info("To start it in NVIDIA's container:\n  %s", container.command(folder))
    if deployment.backend == "python":
        log.info("To start it here:\n  trt-attn serve %s", shlex.quote(str(folder)))
