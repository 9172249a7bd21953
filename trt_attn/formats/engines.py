"""The engines in a bundle. Beside each lies a record of everything that it was built from."""

import hashlib
import json
import logging
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from xxhash import xxh128

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.formats import digests
from trt_attn.formats.bundle import ENGINE_PREFIX, Bundle
from trt_attn.formats.digests import Digest
from trt_attn.formats.schema import Document, Schema, require

log = logging.getLogger(__name__)

_REMEDY = "Remove it, and build it again."
_ALIGNMENT = 4096  # of each plan in a file


class BuildConfig(Schema):
    """Everything that decides an engine's content. The engine's file is named by a hash of it."""

    builder: str  # TensorRT or TensorRT-RTX
    version: str  # the builder's
    gpu: str | None  # None for TensorRT-RTX
    model: str  # the bundle's digest
    trt_attn: str  # our version
    attention: Literal["plugin", "native", "stock"]
    launcher: Literal["library", "aot", "cupy"] | None  # None without plugins
    kernels: str | None  # the kernels' fingerprint
    weight_streaming: bool
    step_cache: bool = False  # The engine's file then has three TensorRT plans: the model's head, body and tail.
    archs: list[str] = []  # the GPUs that TensorRT-RTX was told to build for
    bounds: dict[str, tuple[PositiveInt, PositiveInt, PositiveInt]]  # min, opt and max of each dynamic dimension

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(["batch", "image_tokens", "text_tokens"], self.bounds, "bounds.")
        if "latent_frames" in self.bounds:
            require(["latent_height", "latent_width"], self.bounds, "bounds.")
        return self

    @property
    def arch(self) -> str | None:
        """The architecture of the engine's GPU, like sm_89."""
        return self.gpu and self.gpu.rpartition("(")[2].rstrip(")")

    def matches(self, wanted: Mapping[str, Any]) -> bool:
        """Whether every field named in `wanted` has the value given there."""
        return all(getattr(self, name) == value for name, value in wanted.items())


class BlockTiming(Schema):
    path: str
    count: PositiveInt  # how many blocks are like the one at `path`
    seconds: dict[str, float]  # for each arrangement


class Timings(Schema):
    """What `--attention auto` measured."""

    launcher: str
    kernels: str  # the kernels' fingerprint
    blocks: list[BlockTiming] = Field(min_length=1)

    def totals(self) -> dict[str, float]:
        """The seconds for all blocks, for each arrangement that was timed on every kind of block."""
        complete = [name for name in self.blocks[0].seconds if all(name in block.seconds for block in self.blocks)]
        return {name: sum(block.count * block.seconds[name] for block in self.blocks) for name in complete}


class GpuRun(Schema):
    """What `build` saw when it ran and checked the engine."""

    activation_bytes: NonNegativeInt  # that TensorRT asks for at the largest shapes
    gpu_bytes: PositiveInt  # all of that GPU's memory


class EngineRecord(Document):
    config: BuildConfig = Field(validation_alias="recipe", serialization_alias="recipe")
    bytes: int  # of the engine
    xxh128: Digest | None = None  # of the engine
    timings: Timings | None = None
    run: GpuRun | None = None  # None if the engine could not run where it was built
    plans: list[tuple[NonNegativeInt, PositiveInt]] | None = None  # the offset and bytes of each, if there are several

    @model_validator(mode="after")
    def _plans_fit(self) -> Self:
        if len(self.plans or ()) != (3 if self.config.step_cache else 0):
            raise ValueError("plans must have 3 entries if recipe.step_cache is true, and otherwise none")
        if any(offset + size > self.bytes for offset, size in self.plans or ()):
            raise ValueError(f"plans go past the engine's {self.bytes} bytes")
        return self


class Engine(NamedTuple):
    path: Path
    config: BuildConfig


def path_for(bundle: Bundle, config: BuildConfig) -> Path:
    key = hashlib.sha256(json.dumps(config.model_dump(exclude_unset=True), sort_keys=True).encode()).hexdigest()[:16]
    return (
        bundle.path
        / f"{ENGINE_PREFIX}-{'' if config.gpu else 'rtx-'}{'split-' if config.step_cache else ''}{key}.engine"
    )


def save(
    bundle: Bundle, plans: Sequence[Any], config: BuildConfig, timings: Timings | None = None, run: GpuRun | None = None
) -> Path:
    """Store an engine, which is one buffer or with `step_cache` three, and its record. Returns the engine's path."""
    path = path_for(bundle, config)
    hasher = xxh128()
    spans = []
    # If an export replaced the bundle during the build, the engine may hold weights of both, and is dropped.
    with staging.whole_file(path, follow_symlinks=False) as name, bundle.unchanged(), name.open("wb") as file:
        for plan in (memoryview(buffer) for buffer in plans):
            for content in (bytes(-file.tell() % _ALIGNMENT), plan):
                file.write(content)
                hasher.update(content)
            spans.append((file.tell() - plan.nbytes, plan.nbytes))
        size = file.tell()
    plan_spans = spans if config.step_cache else None
    record = EngineRecord(
        config=config, bytes=size, xxh128=hasher.hexdigest(), timings=timings, run=run, plans=plan_spans
    )
    with staging.whole_file(record_of(path), follow_symlinks=False) as file:
        file.write_text(record.to_json())
    return path


@contextmanager
def mapped(engine: Path) -> Iterator[list[memoryview]]:
    """Memory-map an engine's file, and yield a view of each TensorRT plan in it.

    Raises InputError if the file is damaged, which TensorRT may not notice.
    """
    record = read_record(engine)
    with ExitStack() as stack:
        file = stack.enter_context(engine.open("rb"))
        whole = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        view = stack.enter_context(memoryview(whole))
        verify(engine, xxh128(view).hexdigest())
        spans = record.plans or [(0, record.bytes)]
        yield [stack.enter_context(view[offset : offset + size]) for offset, size in spans]


def stored(bundle: Bundle) -> dict[Path, EngineRecord]:
    """The record of each complete engine, by path. Warns of each damaged engine.

    The engine that `build` last made or reused comes last.
    """
    engines = {}
    remedy = "That engine is passed over; remove it, or build it again."
    paths = [path for path in bundle.path.glob(f"{ENGINE_PREFIX}-*.engine") if record_of(path).exists()]
    for path in sorted(paths, key=lambda path: record_of(path).lstat().st_mtime_ns):
        try:
            record = EngineRecord.from_file(record_of(path), remedy)
        except InputError as error:
            log.warning("%s", error)
            continue
        size = path.stat().st_size if path.exists() else 0
        if size == record.bytes:
            engines[path] = record
        else:
            log.warning("%s has %d bytes, but %s says %d. %s", path, size, record_of(path).name, record.bytes, remedy)
    return engines


def newest(bundle: Bundle, suits: Callable[[BuildConfig], bool]) -> Engine | None:
    """The newest engine that `suits` accepts and that was built from this graph and these weights, or None."""
    candidates = [Engine(path, record.config) for path, record in stored(bundle).items() if suits(record.config)]
    digest = bundle.digest() if candidates else None
    return next((engine for engine in reversed(candidates) if engine.config.model == digest), None)


def verify(engine: Path, digest: str) -> None:
    """Raises InputError if `digest` is not the one that the engine had when it was built."""
    if read_record(engine).xxh128 not in (None, digest):
        raise InputError(f"{engine} has changed since the build: its digest is not xxh128 in its record. {_REMEDY}")


def is_intact(engine: Path, record: EngineRecord) -> bool:
    return record.xxh128 is None or record.xxh128 == digests.of_file(engine)


def prefer(engine: Path, record: EngineRecord, timings: Timings | None, run: GpuRun | None) -> None:
    """Mark the engine as the newest, and record any `timings` that chose it and any new `run`."""
    updated = record.model_copy(update={"timings": timings or record.timings, "run": run or record.run})
    # A bundle may be read-only.
    with suppress(OSError), staging.whole_file(record_of(engine), follow_symlinks=False) as file:
        file.write_text(updated.to_json())


def remove(engine: Path) -> None:
    """Delete an engine and its record. The record goes first, since an engine without one is never loaded."""
    record_of(engine).unlink()
    engine.unlink()


def read_record(engine: Path) -> EngineRecord:
    return EngineRecord.from_file(record_of(engine), _REMEDY)


def record_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")
