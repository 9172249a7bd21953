"""A Triton model repository: the folder that `deploy` writes and `serve` starts. docs/deploy.md has the format."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.families.video import VIDEO_PIPELINES
from trt_attn.formats import model_config
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.schema import (
    Document,
    Schema,
    TensorSpec,
    Word,
    check_model_config,
    dynamic_dimensions,
    expect,
    require,
)
from trt_attn.formats.tuning import Skipping
from trt_attn.ops import dtypes
from trt_attn.ops.contract import FLOATS

log = logging.getLogger(__name__)

TRANSFORMER, TEXT_TO_IMAGE = MODELS = "transformer", "text_to_image"
CONFIG, DEPLOYMENT, BUNDLE, PIPELINE = "config.pbtxt", "deployment.json", "bundle", "pipeline"
PLAN = "model.plan"  # the engine, for Triton's TensorRT backend
BACKENDS = ("tensorrt", "onnxruntime", "python")
PLUGIN_LIBRARY = "libtrt_attn_plugins.so"  # At the top, so that its flag holds for every version.
LORA_NAME = r"[A-Za-z0-9_-]{1,64}"
DTYPES = (*dtypes.TORCH, "uint8", "int8", "int16", "int32", "int64")  # those that a request may have
MAX_QUEUE = 64  # for images, unless `deploy` is given another


class Settings(Schema):
    """The options of `deploy` that hold until they are given again, so that new weights do not reset a service."""

    instances: int | None = None
    size: str | int | None = None
    batch: str | int | None = None
    text_tokens: str | int | None = None
    frames: str | int | None = None
    max_steps: int | None = None
    steps: PositiveInt | None = None  # for a request that names none
    guidance: NonNegativeFloat | None = None  # likewise
    max_sequence_length: PositiveInt | None = None  # diffusers' keyword: how far a prompt is padded
    runtime: str | None = None
    cuda_graph: bool | None = None
    arch: list[str] | None = None
    cache_threshold: NonNegativeFloat | None = None
    forecast: float | None = None
    sparsity: float | None = None
    max_queue: PositiveInt | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    @property
    def ranges(self) -> dict[str, str | int | None]:
        """The range settings, keyed by their command-line options."""
        return {"size": self.size, "batch": self.batch, "text-tokens": self.text_tokens, "frames": self.frames}


class PipelineConfig(Schema):
    class_name: Word = Field(validation_alias="class", serialization_alias="class")
    variant: Word | None
    max_steps: PositiveInt
    # The text encoder's adapters in its `loras` folder. One with a scale is always on: its transformer half was merged.
    loras: dict[Annotated[str, Field(pattern=rf"^{LORA_NAME}(\+\d+)?$")], float | None] = {}
    exported: list[Word] = []  # the parts whose folders are bundles
    longest_side: PositiveInt | None = None  # in pixels, if the VAE runs as an engine
    named: bool | None = None  # whether it came from --pipeline, and not from the bundle; None if that is unknown


class Deployment(Document):
    """One version's deployment.json. Later releases may add fields with defaults, and must go on reading these."""

    HEADER: ClassVar = {"format": "trt-attn-deployment", "format_version": 1}

    backend: str  # Triton's
    inputs: dict[str, TensorSpec]  # of `transformer`, as a client sends them; none if only its pipeline may call it
    output: TensorSpec | None  # `sample`; a module has `module_outputs` instead
    batches: bool  # whether Triton joins requests; an input with one value for each sample is then [batch, 1]
    dtype: str  # the graph's
    config: dict[str, Any]  # the diffusers model's
    patch: PositiveInt
    ranges: dict[str, tuple[PositiveInt, PositiveInt]]  # the smallest and largest value of each dynamic dimension
    warm_up: dict[str, PositiveInt]  # a value for each dynamic dimension
    runtime: str | None  # on the Python backend, the `backend` for `load`
    cuda_graph: bool
    tensorrt: str | None  # the version that built the engine, if there is one
    gpu: str | None  # the kind that the engine was built for
    pipeline: PipelineConfig | None  # for `text_to_image`
    # The inputs and the output that are `dtype` inside the graph, but fp32 in requests.
    sent_as_fp32: list[str] = Field(validation_alias="widened", serialization_alias="widened")
    settings: Settings
    # The names that a request may choose; None if the graph has no LoRA inputs.
    loras: list[Annotated[str, Field(pattern=f"^{LORA_NAME}$")]] | None = None
    second_loras: list[str] = []  # those that change `transformer_2` in place of `transformer`
    incomplete_loras: list[str] = []  # those whose text-encoder keys, if they had any, were not stored
    replaced: PositiveInt | None = None  # the version that was served before this one
    text_to_image: PositiveInt | None = None  # Up to 0.2.0: without a `pipeline`, that model's version that stays
    module_outputs: dict[str, TensorSpec] = {}  # for the bundle of any module, which has no `config`
    transformer_only: bool = False
    # The shortest and the longest text that `text_to_image` sends. `transformer` takes these lengths beside `ranges`.
    padded_text: tuple[PositiveInt, PositiveInt] | None = None
    gpu_needs: GpuNeeds | None = None
    # How `text_to_image` skips steps: as `settings` ask, or else as `tune` chose.
    skipping: Skipping = Skipping()
    tuned_steps: PositiveInt | None = None  # what `tune` measured; the default unless `settings` has `steps`
    name: str | None = None  # the model's own, as on the Hub or on disk

    @model_validator(mode="after")
    def _complete(self) -> Self:
        dynamic = dynamic_dimensions(self.inputs)
        require(dynamic, self.warm_up, "warm_up.")
        expect("backend", self.backend, BACKENDS)
        if self.output:
            require({"batch", *dynamic} - {"tokens"}, self.ranges, "ranges.")  # tokens = text_tokens + image_tokens
            check_model_config(self.config, "config.")
            expect("dtype", self.dtype, FLOATS)
            expect("output.dtype", self.output.dtype, dtypes.TORCH)
        elif self.pipeline:
            require({"batch", "image_tokens", "text_tokens"}, self.ranges, "ranges.")
            check_model_config(self.config, "config.")
        elif not self.module_outputs:
            raise ValueError("output is None, expected a tensor")
        for index, name in enumerate(self.sent_as_fp32):
            expect(f"widened.{index}", name, self.inputs | self.outputs)
        for key, specs in {"inputs": self.inputs, "module_outputs": self.module_outputs}.items():
            for name, spec in specs.items():
                expect(f"{key}.{name}.dtype", spec.dtype, dtypes.TORCH if self.output else DTYPES)
        return self

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"sample": self.output} if self.output else self.module_outputs

    @property
    def makes_video(self) -> bool:
        return self.pipeline is not None and self.pipeline.class_name in VIDEO_PIPELINES

    @property
    def max_sequence_length(self) -> int | None:
        """The length that `text_to_image` passes to its pipeline. None for a version without that model."""
        return self.padded_text[1] if self.padded_text else None

    def write(self, folder: Path) -> None:
        (folder / DEPLOYMENT).write_text(self.to_json())

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.from_file(folder / DEPLOYMENT, f"Remove {folder}, and deploy again.")


def lora_file(version: Path, name: str) -> Path:
    return version / "loras" / f"{name}.safetensors"


def versions(model: Path) -> list[int]:
    """The version numbers in a model's folder, oldest first."""
    names = (entry.name for entry in model.iterdir() if entry.is_dir()) if model.is_dir() else ()
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal() and name == str(int(name)))


def stored_versions(repository: Path) -> list[int]:
    """The version numbers of `transformer`, oldest first. Raises InputError if there is none."""
    if not (stored := versions(repository / TRANSFORMER)):
        problem = f"has no version of {TRANSFORMER}" if repository.is_dir() else "is not a folder"
        raise InputError(f"{repository} {problem}, so it is not a repository. Make one: trt-attn deploy DIR -o REPO")
    return stored


def served_version(repository: Path, model: str = TRANSFORMER) -> int | None:
    """The model's newest version, unless `rollback` has pinned another in its configuration. None if it has none.

    Raises InputError if the pinned version is gone.
    """
    stored = versions(repository / model)
    file = repository / model / CONFIG
    if not (stored and file.exists() and (pinned := model_config.read(file).version_policy.specific.versions)):
        return max(stored, default=None)
    if max(pinned) not in stored:
        raise InputError(
            f"{file} names version {max(pinned)}, which is gone. Run trt-attn rollback with --to {stored[-1]}."
        )
    return int(max(pinned))


def latest(repository: Path, model: str = TRANSFORMER) -> Deployment | None:
    """The `Deployment` of the version that was last deployed or rolled back to, or None."""
    version = served_version(repository, model)
    return None if version is None else Deployment.read(repository / model / str(version))


def model_versions(repository: Path, version: int) -> dict[str, int]:
    """Each model's folder number for `version`. `transformer` is last, since writing it commits a change."""
    deployment = Deployment.read(repository / TRANSFORMER / str(version))
    images = version if deployment.pipeline else deployment.text_to_image
    if images and images in versions(repository / TEXT_TO_IMAGE):
        return {TEXT_TO_IMAGE: images, TRANSFORMER: version}
    return {TRANSFORMER: version}


def weights_version(repository: Path, pipeline_version: int) -> int:
    """The version of `transformer` that a version of `text_to_image` runs: its own, or the served one that keeps it."""
    served = served_version(repository)
    is_kept = served and model_versions(repository, served).get(TEXT_TO_IMAGE) == pipeline_version
    return served if served and is_kept else pipeline_version


def config_for(repository: Path, model: str, version: int) -> ModelConfig:
    """The model's own configuration, which the user may edit, if `version` is served. Otherwise the version's copy."""
    is_current = served_version(repository, model) == version
    return model_config.read(repository / model / ("" if is_current else str(version)) / CONFIG)


def with_edits(repository: Path, model: str, config: ModelConfig) -> ModelConfig:
    """Return `config`, another version's configuration, with the user's edits to the model's own config.pbtxt.

    Where the two versions differ in a field, `config` wins over the edit.
    """
    file = repository / model / CONFIG
    try:
        edited = model_config.read(file)
        original = model_config.read(repository / model / str(served_version(repository, model)) / CONFIG)
    except InputError:  # A new model has neither file, and `rollback` repairs a damaged one.
        return config
    edits = model_config.differences(original, edited)
    changes = model_config.differences(original, config)
    if kept := [name for name in edits if name not in changes]:
        log.info("Keeping your edits to %s in %s.", ", ".join(kept), file)
    if replaced := [name for name in edits if name in changes]:
        log.warning("This version has its own %s, in place of your edits in %s.", ", ".join(replaced), file)
    return model_config.with_fields(config, edited, kept)


def server_flags(repository: Path, seen_as: str) -> list[str]:
    """The flags for a tritonserver that sees the repository at the path `seen_as`."""
    # A new version loads beside the old one, which serves until then. Triton must not guess at the configuration.
    flags = ["--model-control-mode=poll", "--repository-poll-secs=1", "--disable-auto-complete-config"]
    flags += ["--strict-readiness=false"]  # Otherwise Triton is "not ready" while a new version loads.
    return [f"--model-repository={seen_as}", *flags, *plugin_flags(repository, seen_as)]


def plugin_flags(repository: Path, seen_as: str) -> list[str]:
    """The flags that load the repository's plugin library, if it has one.

    `version-compatible` lets an engine hold host code, as an engine with a copy of the library does.
    """
    settings = (f"plugins={seen_as}/{PLUGIN_LIBRARY}", "version-compatible=true")
    return [f"--backend-config=tensorrt,{setting}" for setting in settings if (repository / PLUGIN_LIBRARY).is_file()]


def check_destination(repository: Path) -> None:
    """Raises InputError unless `repository` is new, empty or a repository that `deploy` wrote."""
    is_ours = any(repository.glob(f"{TRANSFORMER}/*/{DEPLOYMENT}"))
    staging.check_folder(repository, "a repository from trt-attn deploy", is_ours)


@contextmanager
def staged(repository: Path) -> Iterator[Path]:
    """Yield a folder to fill with each model's new version, under the model's name, and with any top-level files.

    Triton loads every folder in a repository as a model. So this folder lies beside the repository, unless the
    repository is a mount point or its parent is read-only.
    """
    parent = repository.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    inside = repository.is_dir() and (repository.resolve().is_mount() or not os.access(parent, os.W_OK))
    with staging.scratch_folder(repository if inside else parent) as scratch:
        yield scratch


def publish(scratch: Path, repository: Path, version: int) -> None:
    """Move the staged files into the repository, so that after any rename it serves one whole version.

    `transformer` goes last, since its version is the one that `serve` follows. A new repository is one rename.
    """
    target = repository if repository.is_dir() else scratch / "repository"
    target.mkdir(exist_ok=True)
    for file in [entry for entry in scratch.iterdir() if entry.is_file()]:
        file.replace(target / file.name)
    for model in reversed(MODELS):
        if (scratch / model).is_dir():
            _publish_model(scratch, target, model, version)
    if target != repository:
        target.rename(repository)


def _publish_model(scratch: Path, repository: Path, model: str, version: int) -> None:
    """A version and its configuration take effect together, with the last rename."""
    staged_version = scratch / model
    folder = repository / model
    config = model_config.as_text(with_edits(repository, model, model_config.read(staged_version / CONFIG))).encode()
    spare = scratch / f"{model}.model"
    spare.mkdir()
    if not folder.is_dir():
        (spare / CONFIG).write_bytes(config)
        staged_version.rename(spare / str(version))
        spare.rename(folder)
        return

    def set_config(content: bytes) -> None:
        if not (folder / CONFIG).is_file() or (folder / CONFIG).read_bytes() != content:
            (spare / CONFIG).write_bytes(content)
            (spare / CONFIG).replace(folder / CONFIG)

    served = served_version(repository, model)
    current = folder / CONFIG if (folder / CONFIG).is_file() else folder / str(served) / CONFIG
    if served and current.read_bytes() != config:  # The old configuration must not reach the new version.
        set_config(model_config.as_text(model_config.pinned(model_config.read(current), [served])).encode())
    else:
        set_config(config)
    staged_version.rename(folder / str(version))
    set_config(config)


def next_version(repository: Path) -> int:
    return 1 + max((version for name in MODELS for version in versions(repository / name)), default=0)
