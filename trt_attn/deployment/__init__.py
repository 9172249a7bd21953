"""From a bundle to a model repository for Triton Inference Server."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trt_attn import staging
from trt_attn.deployment import configs, container, contents, wheel
from trt_attn.deployment.lora_changes import LoraChanges
from trt_attn.deployment.loras import NamedLoras
from trt_attn.deployment.pipeline import check_serves, choose
from trt_attn.deployment.plan import Plan, kept_settings, make_plan
from trt_attn.deployment.served import Served
from trt_attn.errors import InputError
from trt_attn.formats import model_config, repository
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.repository import CONFIG, TEXT_TO_IMAGE, TRANSFORMER, Deployment, Settings
from trt_attn.serving import KEY_VARIABLE

log = logging.getLogger(__name__)
advice = log.getChild("advice")  # on starting a server, which `serve` turns off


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
    forecast: float | None = None,
    sparsity: float | None = None,
    lora: NamedLoras | None = None,
    remove_lora: str | Sequence[str] | None = None,
    max_queue: int | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    max_sequence_length: int | None = None,
) -> Path:
    """Write the repository `output`, or add a version to it. Returns its folder.

    `backend` is `tensorrt`, `onnxruntime` or `python`. `size`, `batch`, `text_tokens` and `frames` are ranges, as for
    `build`, and limit what a request may ask. An option that is left out stays as it was in the last version.
    `lora` maps names to files, which join those that requests may choose; `remove_lora` names those to drop.
    `steps` and `guidance` are for a request that names none. `forecast` or `cache_threshold` skips steps, in place of
    any way that `tune` chose, and `sparsity` blocks of attention. docs/deploy.md describes the rest.

    Raises `TrtAttnError` if the bundle is damaged, if Triton could not load the version, or if its tensors differ from
    the last version's. The repository is then unchanged.
    """
    model_config.new()  # This needs the `serve` extra, so fail before the copy.
    opened = Bundle.open(bundle)
    folder = Path(output).expanduser()
    archs = [arch] if isinstance(arch, str) else list(arch or ())
    ranges = {"size": size, "batch": batch, "text_tokens": text_tokens, "frames": frames}
    options: dict[str, Any] = {
        name: value if value is None or type(value) is int else str(value) for name, value in ranges.items()
    }
    options |= {"instances": instances, "max_steps": max_steps, "runtime": runtime, "cuda_graph": cuda_graph}
    options |= {"steps": steps, "guidance": guidance, "max_sequence_length": max_sequence_length}
    options |= {"max_queue": max_queue, "forecast": forecast, "sparsity": sparsity}
    # Not validated here: `make_plan` checks the values, and names the option at fault.
    asked = Settings.model_construct(**options, arch=archs or None, cache_threshold=cache_threshold)
    with _locked(folder / TRANSFORMER):  # Deploys take turns, since each builds on the last. `serve` is not held up.
        served = Served.read(folder)
        if kept := kept_settings(asked, served):
            log.info("Keeping the last version's %s.", _as_flags(kept))
        with opened.unchanged():
            chosen = choose(opened, pipeline, transformer_only, served)
            plan = make_plan(opened, backend, chosen, LoraChanges.of(lora, remove_lora, served), asked, served)
        _check_compatible(served, plan, folder)
        if plan.pipeline:
            check_serves(plan.pipeline, plan.deployment)
        version = _write(plan, folder)
    _log_summary(plan, served.deployment if served else None, folder, version)
    return folder


def _locked(folder: Path) -> AbstractContextManager[None]:
    return staging.locked(folder) if folder.is_dir() else nullcontext()


def _write(plan: Plan, folder: Path) -> int:
    """Write the planned version into the repository, and return its number."""
    deployment = plan.deployment
    with repository.staged(folder) as scratch:
        with plan.bundle.unchanged():
            contents.write(plan, scratch, folder)
        if deployment.backend == "python" or plan.pipeline:
            wheel.write(scratch, folder)
        with _locked(folder):
            repository.check_destination(folder)
            if (now := repository.served_version(folder)) != deployment.replaced:
                raise InputError(f"{folder} changed to version {now} during this deploy. Run it again.")
            version = repository.next_version(folder)
            deployment.write(scratch / TRANSFORMER)
            (scratch / TRANSFORMER / CONFIG).write_text(configs.transformer(plan, version))
            if plan.pipeline:
                deployment.write(scratch / TEXT_TO_IMAGE)
                (scratch / TEXT_TO_IMAGE / CONFIG).write_text(configs.text_to_image(plan))
            container.write_dockerfile(scratch, folder, deployment)
            repository.publish(scratch, folder, version)
    return version


def _as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        else:
            words += [f"--{option} {item}" for item in (value if isinstance(value, list) else [value])]
    return " ".join(words)


def _check_compatible(served: Served | None, plan: Plan, folder: Path) -> None:
    """All versions of a model share one config.pbtxt and the same clients, so their tensors must agree."""
    deployment = plan.deployment
    if deployment.padded_text and (fewest := deployment.ranges["batch"][0]) > 1:
        raise InputError(f"{TEXT_TO_IMAGE} makes one image at a time, but the batch starts at {fewest}. Start it at 1.")
    if served is None:
        return
    old, new = _tensors(served.deployment), _tensors(deployment)
    if name := next((name for name in old | new if old.get(name) != new.get(name)), None):
        raise InputError(
            f"In {folder}, {name} is {old.get(name, 'absent')}, but in this version it would be "
            f"{new.get(name, 'absent')}. Deploy to a new folder."
        )


def _tensors(deployment: Deployment) -> dict[str, object]:
    """What all versions must agree on, keyed by the names that the error message uses."""
    outputs = {f"the output {name}": spec for name, spec in deployment.module_outputs.items()}
    return {
        "the backend": deployment.backend,
        **deployment.inputs,
        "the output": deployment.output,
        "dynamic batching": deployment.batches,
        **outputs,
    }


def _log_summary(plan: Plan, previous: Deployment | None, folder: Path, version: int) -> None:
    deployment = plan.deployment
    models = f"{TRANSFORMER} on Triton's {deployment.backend} backend"
    if plan.pipeline:
        models = f"{models}, and {TEXT_TO_IMAGE}" if deployment.inputs else TEXT_TO_IMAGE
    log.info("Wrote version %d to %s: %s.", version, folder, models)
    if deployment.module_outputs:
        log.info("It takes %s, and gives %s.", ", ".join(deployment.inputs), ", ".join(deployment.outputs))
    elif deployment.backend == "python" or plan.pipeline:
        limits = plan.limits.options() | (
            {"steps": f"1..{deployment.pipeline.max_steps}"} if deployment.pipeline else {}
        )
        log.info("Requests may have %s.", ", ".join(f"{name} {text}" for name, text in limits.items()))
    if plan.pipeline and plan.pipeline.exported:
        log.info("%s runs these exported components: %s.", TEXT_TO_IMAGE, ", ".join(plan.pipeline.exported))
    if deployment.loras:
        log.info("Requests may choose the LoRAs %s.", ", ".join(deployment.loras))
    if forecast := deployment.skipping.forecast:
        log.info('%s skips steps with %s, unless a request has the quality "high".', TEXT_TO_IMAGE, forecast)
    if sparsity := deployment.skipping.sparsity:
        log.info('%s runs attention at sparsity %g, unless a request has the quality "high".', TEXT_TO_IMAGE, sparsity)
    if threshold := deployment.skipping.cache_threshold:
        log.info("%s skips steps at a threshold of %g, which changes its images.", TEXT_TO_IMAGE, threshold)
    if plan.pipeline and deployment.backend != "python":
        log.warning("Each model loads its own copy of the weights. With --backend python, one is enough for images.")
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
    with_key = f", with {KEY_VARIABLE} set" if (folder / TEXT_TO_IMAGE).is_dir() else ""
    advice.info("To start it in NVIDIA's container%s:\n  %s", with_key, container.command(folder))
    if deployment.backend == "python":
        advice.info("To start it here:\n  trt-attn serve %s", shlex.quote(str(folder)))
