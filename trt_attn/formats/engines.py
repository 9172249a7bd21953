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
    kernels: str | None  # their fingerprint
    weight_streaming: bool
    step_cache: bool = False  # Its file then has three TensorRT plans: the model's head, body and tail.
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
        """Its GPU's, like sm_89."""
        return self.gpu and self.gpu.rpartition("(")[2].rstrip(")")

    def matches(self, wanted: Mapping[str, Any]) -> bool:
        """Whether each of those fields has that value."""
        return all(getattr(self, name) == value for name, value in wanted.items())


class BlockTiming(Schema):
    path: str
    count: PositiveInt  # of the blocks that are like it
    seconds: dict[str, float]  # for each arrangement


class Timings(Schema):
    """What `--attention auto` measured."""

    launcher: str
    kernels: str  # their fingerprint
    blocks: list[BlockTiming] = Field(min_length=1)

    def totals(self) -> dict[str, float]:
        """The seconds for all blocks, of each arrangement that ran every kind."""
        complete = [name for name in self.blocks[0].seconds if all(name in each.seconds for each in self.blocks)]
        return {name: sum(each.count * each.seconds[name] for each in self.blocks) for name in complete}


class GpuRun(Schema):
    """What `build` saw when it ran and checked the engine."""

    activation_bytes: NonNegativeInt  # that TensorRT asks for at the largest shapes
    gpu_bytes: PositiveInt  # all of that GPU's memory


class EngineRecord(Document):
    config: BuildConfig = Field(validation_alias="recipe", serialization_alias="recipe")
    bytes: int  # of the engine
    xxh128: Digest | None = None  # of the engine; release 0.1.0 recorded none
    timings: Timings | None = None
    run: GpuRun | None = None  # None if the engine could not run where it was built
    plans: list[tuple[NonNegativeInt, PositiveInt]] | None = None  # the offset and bytes of each, if there are several

    @model_validator(mode="after")
    def _plans_fit(self) -> Self:
        if len(self.plans or ()) != (3 if self.config.step_cache else 0):
            raise ValueError("plans must have 3 entries if recipe.step_cache is true, and otherwise none")
        if any(at + size > self.bytes for at, size in self.plans or ()):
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
    path, hasher, places = path_for(bundle, config), xxh128(), []
    # If an export replaced the bundle during the build, the engine may hold weights of both, and is dropped.
    with staging.whole_file(path, follow_symlinks=False) as name, bundle.unchanged(), name.open("wb") as file:
        for plan in (memoryview(each) for each in plans):
            for content in (bytes(-file.tell() % _ALIGNMENT), plan):
                file.write(content)
                hasher.update(content)
            places.append((file.tell() - plan.nbytes, plan.nbytes))
        size = file.tell()
    several = places if config.step_cache else None
    record = EngineRecord(config=config, bytes=size, xxh128=hasher.hexdigest(), timings=timings, run=run, plans=several)
    with staging.whole_file(record_of(path), follow_symlinks=False) as file:
        file.write_text(record.to_json())
    return path


@contextmanager
def mapped(engine: Path) -> Iterator[list[memoryview]]:
    """Each TensorRT plan in an engine's file. Raises InputError if it is damaged, which TensorRT may not notice."""
    described = read_record(engine)
    with ExitStack() as stack:
        file = stack.enter_context(engine.open("rb"))
        whole = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        view = stack.enter_context(memoryview(whole))
        verify(engine, xxh128(view).hexdigest())
        yield [stack.enter_context(view[at : at + size]) for at, size in described.plans or [(0, described.bytes)]]


def stored(bundle: Bundle) -> dict[Path, EngineRecord]:
    """The whole engines, with a warning for each damaged one. The one that `build` last made or reused comes last."""
    engines, remedy = {}, "That engine is passed over; remove it, or build it again."
    paths = [path for path in bundle.path.glob(f"{ENGINE_PREFIX}-*.engine") if record_of(path).exists()]
    for path in sorted(paths, key=lambda path: record_of(path).lstat().st_mtime_ns):
        try:
            record = EngineRecord.from_file(record_of(path), remedy)
        except InputError as error:
            log.warning("%s", error)
            continue
        if (size := path.stat().st_size if path.exists() else 0) == record.bytes:
            engines[path] = record
        else:
            log.warning("%s has %d bytes, but %s says %d. %s", path, size, record_of(path).name, record.bytes, remedy)
    return engines


def newest(bundle: Bundle, suits: Callable[[BuildConfig], bool]) -> Engine | None:
    """The last engine that suits, and was built from this graph and these weights."""
    candidates = [Engine(path, record.config) for path, record in stored(bundle).items() if suits(record.config)]
    digest = bundle.digest() if candidates else None
    return next((each for each in reversed(candidates) if each.config.model == digest), None)


def verify(engine: Path, digest: str) -> None:
    """Raises InputError if `digest` is not the one that the engine had when it was built."""
    if read_record(engine).xxh128 not in (None, digest):
        raise InputError(f"{engine} has changed since the build: its digest is not xxh128 in its record. {_REMEDY}")


def is_intact(engine: Path, record: EngineRecord) -> bool:
    return record.xxh128 is None or record.xxh128 == digests.of_file(engine)


def prefer(engine: Path, record: EngineRecord, timings: Timings | None, run: GpuRun | None) -> None:
    """Make it the newest, and record any timings that chose it and any new run."""
    updated = record.model_copy(update={"timings": timings or record.timings, "run": run or record.run})
    # A bundle may be read-only.
    with suppress(OSError), staging.whole_file(record_of(engine), follow_symlinks=False) as file:
        file.write_text(updated.to_json())


def remove(engine: Path) -> None:
    """The record goes first, since an engine without one is never loaded."""
    record_of(engine).unlink()
    engine.unlink()


def read_record(engine: Path) -> EngineRecord:
    return EngineRecord.from_file(record_of(engine), _REMEDY)


def record_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")
