"""A bundle: the folder that `export` writes and every later step reads. docs/bundle.md describes the format."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.formats import digests, graph_checks
from trt_attn.formats.component_index import INDEX, ComponentIndex
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.paths import checkpoint_files, pipeline_indexes
from trt_attn.ops.nodes import count_fusions
from trt_attn.skipping.sparsity import check_threshold
from trt_attn.staging import AnyPath as AnyPath

GRAPH, WEIGHTS, MANIFEST = FILES = "model.onnx", "model.onnx.data", "manifest.json"
EXAMPLE = "model.example.safetensors"  # only for a module
CALLS = "model.calls.safetensors"  # only for a transformer whose calls were learned
GRAPHS = "model.graphs"  # a module's further graphs, each a bundle in a numbered folder
PYTORCH_WEIGHTS = "model.pytorch.safetensors"  # those of a model that are in none of its graphs
LORAS = "model.loras"  # a copy of each merged LoRA
ENGINE_PREFIX = "tensorrt"
KERNELS = "kernels"  # compiled ahead for ONNX Runtime on CUDA
_IN_COMPONENT = (*FILES, EXAMPLE, CALLS, GRAPHS, PYTORCH_WEIGHTS, LORAS, KERNELS, "config.json")  # besides its engines
_PENDING = ".trt-attn-pending"
_REMEDY = "Copy the bundle again, or export it again."


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    strict: bool = True
    _state: object = field(default=None, repr=False)  # `_state_of` the folder, when the bundle was opened

    @classmethod
    def open(cls, path: AnyPath, strict: bool = True) -> "Bundle":
        """Read and check the manifest. Raises InputError if `path` is not a whole bundle.

        Without `strict`, the graph may differ from what was exported. `compare` uses this to show where.
        """
        folder = Path(path).expanduser()
        try:
            _finish_replacement(folder)
        except OSError as error:  # The folder is read-only, so read the pending files in place, if all are there.
            if all((folder / _PENDING / name).is_file() for name in FILES):
                folder = folder / _PENDING
            elif _is_replacing(folder):
                raise InputError(
                    f"An export into {folder} was cut short, and cannot be finished ({error.strerror}). "
                    "Run any command on it once with the right to write there, or on a copy."
                ) from error
        state = _state_of(folder)
        with _unchanged(folder, state):
            if not is_bundle(folder):
                problem = f"has no trt-attn {MANIFEST}" if folder.is_dir() else "is not a folder"
                raise InputError(f"{folder} {problem}, so it is not a bundle. Make one: trt-attn export SOURCE -o DIR")
            manifest = Manifest.from_file(folder / MANIFEST, _REMEDY)
            for name in (GRAPH, WEIGHTS):
                if not (folder / name).is_file():
                    raise InputError(f"{folder / name} is missing. {_REMEDY}")
            if (size := (folder / WEIGHTS).stat().st_size) != manifest.weights_bytes:
                raise InputError(
                    f"{folder / WEIGHTS} has {size:,} bytes, expected {manifest.weights_bytes:,} "
                    f"(weights_bytes in {MANIFEST}). {_REMEDY}"
                )
        return cls(folder, manifest, strict, state)

    @property
    def source(self) -> Path:
        return self.path / str(self.manifest.source.path)

    @property
    def source_pipeline(self) -> Path | None:
        """The folder of the pipeline that --pipeline named, or else of the one around the source, if it is there."""
        if (record := self.manifest.source.pipeline) and record.path:
            folder = self.path / record.path
        elif self.manifest.is_transformer and self.source.name == "transformer":
            folder = self.source.parent
        else:
            return None
        return folder if pipeline_indexes(folder) else None

    def files(self) -> list[Path]:
        """The bundle's own files, including its engines and kernels."""
        source = self.manifest.source
        names = [*FILES, EXAMPLE] if source.example else [*FILES]
        names += [CALLS] if source.calls else []
        names += [PYTORCH_WEIGHTS] if source.component and source.component.weights else []
        further = [file for graph in self.graphs()[1:] for file in graph.files()]
        return [*(self.path / name for name in names), *_engine_files(self.path), *self.kernel_files(), *further]

    def graphs(self) -> list["Bundle"]:
        """This bundle, and then one for each further kind of call, submodule or run of blocks."""
        return [self, *self._more_graphs]

    @cached_property
    def _more_graphs(self) -> list["Bundle"]:
        numbers = range(1, self.manifest.source.more_graphs + 1)
        return [Bundle.open(self.path / GRAPHS / str(number), self.strict) for number in numbers]

    @property
    def takes_sparsity(self) -> bool:
        return any(graph.manifest.takes_sparsity for graph in self.graphs())

    def check_sparsity(self, sparsity: float | None) -> None:
        """Raises InputError for a bad `sparsity`, or one above 0 if the bundle has no sparse attention."""
        if sparsity is not None:
            check_threshold(sparsity, self.takes_sparsity, str(self.path))

    def require_single_graph(self, runner: str) -> None:
        """Raises InputError unless one graph computes the whole model. `runner` names what needs that."""
        source = self.manifest.source
        name = source.component.class_name if source.component else source.module
        if source.submodule or (source.route and source.route.blocks):
            problem = f"keeps {name} in PyTorch, around graphs for its {source.submodule or 'blocks'}"
        elif source.more_graphs:
            problem = f"has a graph for each of {source.more_graphs + 1} kinds of call of {name}"
        else:
            return
        raise InputError(f"{runner} needs a single graph, but {self.path} {problem}. Run it with trt_attn.load.")

    def source_files(self) -> list[Path]:
        """The files of the checkpoint and the adapters that the bundle was exported from."""
        loras = [self.path / lora.path for lora in self.manifest.source.loras]
        return checkpoint_files(self.source, loras + self.ip_adapter_files())

    def ip_adapter_files(self) -> list[Path]:
        return [self.path / adapter for adapter in self.manifest.source.ip_adapters]

    def kernel_files(self) -> list[Path]:
        return _kernel_files(self.path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Wrap any reading of the bundle's files. Raises InputError at the end if they have changed since `open`."""
        with _unchanged(self.path, self._state):
            yield

    def load_model(self) -> ir.Model:
        """Load the graph, leaving its weights on disk. Raises InputError if it is damaged or the manifest disagrees."""
        with self.unchanged():
            try:
                model = ir.load(self.path / GRAPH)
                graph_checks.check_external_data(model, WEIGHTS, self.manifest.weights_bytes)
            except OSError:
                raise
            except Exception as error:  # The parser's exceptions share no base class.
                raise InputError(f"{self.path / GRAPH} is damaged: {str(error).rstrip('.')}. {_REMEDY}") from error
            try:
                if not self.manifest.options.portable:
                    count_fusions(model.graph, self.manifest.expected_ops())
                graph_checks.check_inputs(self.manifest, model.graph)
                if self.manifest.source.family:  # A module's one stage only lists its ops.
                    graph_checks.check_stages(self.manifest, model.graph)
                if self.manifest.source.family is not None:  # A module's tensors may have any name.
                    graph_checks.check_linears(self.manifest, model.graph)
                if self.strict:
                    graph_checks.check_promises(self.manifest, model.graph)
            except ValueError as error:
                advice = "" if isinstance(error, InputError) else f". {_REMEDY}"
                raise InputError(f"{self.path / MANIFEST} does not match {GRAPH}: {error}{advice}") from error
            if self.strict:
                self.verify(GRAPH)
        return model

    @cached_property
    def shared_model(self) -> ir.Model:
        """One result of `load_model` for all callers that only read it."""
        return self.load_model()

    def verify(self, name: str = WEIGHTS, digest: str | None = None) -> None:
        """Raises InputError if the graph or the weights are not as they were exported.

        Hashes the file `name`, unless the caller passes its `digest`. Release 0.1.0 recorded no digests to check.
        """
        if recorded := self.manifest.xxh128:
            key, expected = ("graph", recorded.graph) if name == GRAPH else ("weights", recorded.weights)
            with self.unchanged():
                if (digest or digests.of_file(self.path / name)) != expected:
                    raise InputError(
                        f"{self.path / name} has changed since the export: its digest is not xxh128.{key} in "
                        f"{MANIFEST}. {_REMEDY} If you edited it on purpose, remove xxh128 from {MANIFEST}."
                    )

    def digest(self) -> str:
        """The model's identity in engine records. Reads the weights only if the manifest lacks their digest."""
        with self.unchanged():
            hasher = hashlib.sha256((self.path / GRAPH).read_bytes())
            if self.manifest.xxh128 is None:
                return digests.of_file(self.path / WEIGHTS, hasher)
            hasher.update(self.manifest.xxh128.weights.encode())
            return hasher.hexdigest()


def is_bundle(folder: Path) -> bool:
    """Whether `folder` holds a bundle, even a damaged one, so that it can be exported again.

    The file name alone does not tell, since other programs write a manifest.json too.
    """
    file = folder / MANIFEST
    marks = (Manifest.HEADER["format"], "weights_bytes")
    text = file.read_bytes().replace(b"\0", b"") if file.is_file() else b""  # Some editors save as UTF-16.
    return any(f'"{mark}"'.encode() in text for mark in marks)


def check_destination(folder: Path) -> None:
    """Raises InputError unless `folder` is new, empty or a bundle."""
    _finish_replacement(folder)
    staging.check_folder(folder, "a bundle", is_bundle(folder))
    if (pending := folder / _PENDING).is_dir() and not pending.is_symlink() and not _has_pending(folder):
        raise InputError(f"{pending} holds files that no export left there, and an export needs that name. Move it.")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose content becomes the bundle if the block succeeds.

    An existing folder stays in place, since it may be a mount point or hold the user's own files. One rename commits
    the new content, which then moves in; whoever opens the bundle next finishes that move if it was cut short.
    """
    check_destination(folder)
    existed = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staging.scratch_folder(folder if existed else folder.parent) as scratch:
        content = scratch / "bundle"
        content.mkdir()
        yield content
        check_destination(folder)
        with suppress(FileNotFoundError, IsADirectoryError):
            (folder / _PENDING).unlink()  # a link or a file that has taken the name
        content.rename(folder / _PENDING if folder.exists() else folder)
    _finish_replacement(folder)


def _has_pending(folder: Path) -> bool:
    """Whether an export left the pending folder. Its manifest moves out last, so it has one unless it is empty."""
    pending = folder / _PENDING
    try:
        return not pending.is_symlink() and (is_bundle(pending) or not any(pending.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _is_replacing(folder: Path) -> bool:
    return _has_pending(folder) and (folder / _PENDING / MANIFEST).exists()


def _finish_replacement(folder: Path) -> None:
    if not _has_pending(folder):
        return
    with staging.locked(folder):
        if not _has_pending(folder):
            return
        if (folder / _PENDING / GRAPH).exists():  # The graph moves first, so the index is still the old bundle's.
            _remove_components(folder)
        entries = sorted((folder / _PENDING).iterdir(), key=lambda entry: (entry.name == MANIFEST, entry.name != GRAPH))
        is_another_model = entries and not _same_model(folder, folder / _PENDING)
        stale_files = (*_engine_files(folder), *_kernel_files(folder)) if is_another_model else ()
        for stale in stale_files:
            if stale.parent.resolve().is_relative_to(folder.resolve()):  # A linked folder is not the bundle's.
                stale.unlink()
        for entry in entries:
            old = folder / entry.name
            if old.is_symlink() and entry.is_dir():
                old.unlink()
            elif entry.is_dir():
                shutil.rmtree(old, ignore_errors=True)
            entry.replace(old)
        if entries and f'"{LORAS}/'.encode() not in (folder / MANIFEST).read_bytes():
            shutil.rmtree(folder / LORAS, ignore_errors=True)  # rmtree follows no symlink.
        (folder / _PENDING).rmdir()


def component_entries(folder: Path) -> list[str]:
    """The names in `folder` that an earlier export's components take. A damaged index vouches only for itself."""
    try:
        index = ComponentIndex.in_folder(folder)
    except InputError:
        return [INDEX]
    return index.entries() if index else []


def _remove_components(folder: Path) -> None:
    """Remove the old bundle's components and further graphs. An unchanged graph keeps its engines and kernels."""
    for name in (*component_entries(folder), CALLS, GRAPHS, PYTORCH_WEIGHTS):
        old = folder / name
        if old.is_symlink() or not old.is_dir():
            old.unlink(missing_ok=True)
            continue
        for graph in [file.parent for file in old.rglob(MANIFEST)]:
            if _same_model(graph, new := folder / _PENDING / graph.relative_to(folder)):
                for file in (*_engine_files(graph), *_kernel_files(graph)):
                    if file.parent.resolve().is_relative_to(graph.resolve()):
                        (target := new / file.relative_to(graph)).parent.mkdir(parents=True, exist_ok=True)
                        file.rename(target)
        if is_bundle(old):
            _move_users_files(old, folder / _PENDING / name)
        shutil.rmtree(old)


def _move_users_files(component: Path, destination: Path) -> None:
    """Move whatever no command of ours put in a component's folder, which is about to be removed."""
    own = {*_IN_COMPONENT, *(file.name for file in _engine_files(component))}
    for entry in list(component.iterdir()):
        if entry.name not in own and not entry.name.startswith(staging.PREFIX):
            destination.mkdir(exist_ok=True)
            entry.rename(destination / entry.name)


def _same_model(*folders: Path) -> bool:
    """Whether both manifests have the same graph, weights and options, and so suit the same engines and kernels."""
    try:
        old, new = (Manifest.from_file(folder / MANIFEST, _REMEDY) for folder in folders)
    except InputError:
        return False
    same_files = old.xxh128 is not None and (old.xxh128, old.weights_bytes) == (new.xxh128, new.weights_bytes)
    return same_files and old.options == new.options


def _engine_files(folder: Path) -> list[Path]:
    return [file for suffix in ("engine", "engine.json") for file in folder.glob(f"{ENGINE_PREFIX}-*.{suffix}")]


def _kernel_files(folder: Path) -> list[Path]:
    return [file for name in ("*.launch", "*-sm_*.cubin") for file in folder.glob(f"{KERNELS}/sm_*/{name}")]


def _state_of(folder: Path) -> object:
    """A value that changes whenever the graph, the weights or the manifest is replaced or edited."""
    statuses = (file.stat() for name in FILES if (file := folder / name).exists())
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


@contextmanager
def _unchanged(folder: Path, state: object) -> Iterator[None]:
    """Raises InputError if the files no longer match `state`, in place of any error that the block raised.

    Readers check this and take no lock, so that they never hold up an export.
    """

    def check(cause: Exception | None) -> None:
        if _is_replacing(folder) or _state_of(folder) != state:
            raise InputError(
                f"{folder} changed while it was being read. Run this again once the export or copy into it has ended."
            ) from cause

    try:
        yield
    except Exception as error:
        check(error)
        raise
    check(None)
