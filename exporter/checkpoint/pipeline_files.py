"""Finds the text encoders, the VAE and the scheduler that go with a bundle."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.sources import shard_names
from trt_attn.families.pipelines import UPSAMPLER, is_spare_transformer
from trt_attn.formats.bundle import GRAPH, AnyPath, Bundle, is_bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.paths import PIPELINE_INDEX, check_link, is_plain_name, pipeline_indexes
from trt_attn.formats.tensor_files import parse_json, read_json

_OTHER_WEIGHTS = re.compile(r"\.(bin|ckpt|pt|pth|msgpack|h5|onnx|onnx_data|gguf)(\.|$)")
_VARIANT = re.compile(r"\.(?!safetensors|index)(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|json|index)")
_TEXT_SUFFIXES = (".json", ".txt", ".jinja")
_PATH_KEYS = ("name_or_path", "_file")  # endings of the settings in which the libraries note where they loaded from


@dataclass(frozen=True)
class PipelineFiles:
    folder: Path
    class_name: str
    variant: str | None
    files: list[Path]  # relative to the folder. Of an exported part, only its config.json.
    exported: dict[str, Bundle] = field(default_factory=dict)  # the parts that are bundles
    elsewhere: dict[str, Path] = field(default_factory=dict)  # the source's folder, for each part that a bundle lacks

    def path(self, name: Path) -> Path:
        """Where one of `files` lies."""
        return self.elsewhere.get(name.parts[0], self.folder) / name

    def paths(self) -> list[Path]:
        return [self.path(name) for name in self.files]

    def text(self, name: Path) -> bytes | None:
        """A text file as UTF-8 without a byte order mark, which is all that diffusers and transformers read.

        Absolute paths from the machine that saved the file are cut to their last part.
        Returns None if `name` is not a text file. Raises InputError if the file is damaged.
        """
        if name.suffix not in _TEXT_SUFFIXES:
            return None
        file = self.path(name)
        data = file.read_bytes()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 at byte {error.start}. Save it as that.") from error
        if name.name.endswith(("config.json", PIPELINE_INDEX)):
            settings = parse_json(text, file)
            if (cleaned := without_local_paths(settings)) != settings:
                text = json.dumps(cleaned, indent=2) + "\n"
        elif name.name in ("tokenizer.json", "vocab.json"):
            parse_json(text, file)  # The tokenizers' own errors do not name the file.
        return text.encode()

    @contextmanager
    def readable(self) -> Iterator[Path]:
        """A temporary folder for diffusers to load: the text files as `text` gives them, and links to the rest."""
        with tempfile.TemporaryDirectory(prefix="trt-attn-") as folder:
            for name in (*self.files, *(Path(part, GRAPH) for part in self.exported)):
                file = folder / name
                file.parent.mkdir(parents=True, exist_ok=True)
                if (text := self.text(name)) is None:
                    file.symlink_to(self.path(name).absolute())
                else:
                    file.write_bytes(text)
            yield Path(folder)


def without_local_paths(settings: Any, key: str = "") -> Any:
    """A configuration in which each absolute path that only says where it was loaded from is cut to its last part."""
    if isinstance(settings, dict):
        return {name: without_local_paths(value, name) for name, value in settings.items()}
    if isinstance(settings, list):
        return [without_local_paths(value) for value in settings]
    if isinstance(settings, str) and key.endswith(_PATH_KEYS) and (path := PureWindowsPath(settings)).root:
        return path.name  # PureWindowsPath reads both kinds of slash.
    return settings


class NoPipeline(InputError):
    """There is no pipeline that suits the bundle. The message is a clause, for the caller to put in a sentence."""


def find(bundle: Bundle, named: AnyPath | None, source: Path | None = None, edits: bool = False) -> PipelineFiles:
    """Find the pipeline in the folder `named`, or else the one around `source`, which defaults to the bundle's source.

    With `edits`, a pipeline that needs an input image is accepted too.
    Raises NoPipeline if no pipeline can run the bundle, and InputError if its files are damaged.
    """
    source = source or bundle.source
    if named is None and (recorded := bundle.manifest.source.pipeline) and recorded.path:
        named = bundle.path / recorded.path
    if named is None and source.name != "transformer":
        raise _not_whole(source)
    folder = source.parent if named is None else Path(named).expanduser()
    if not (indexes := pipeline_indexes(folder)):
        raise _not_whole(folder)
    family = bundle.manifest.family()
    suitable = [*family.pipelines, *(family.edit_pipelines if edits else ())]
    file = next((path for path in indexes if read_json(path).get("_class_name") in list(suitable)), indexes[0])
    index = read_json(file)
    if (name := index.get("_class_name")) not in list(suitable):
        raise NoPipeline(f"{folder} is a {name}, expected {' or '.join(suitable)}")
    if bundle.manifest.options.controlnet:
        raise NoPipeline("the bundle takes a ControlNet's residuals; export it without --controlnet")
    if bundle.manifest.family().ip_adapters:
        raise NoPipeline("the bundle takes an IP-Adapter's images; export it without --ip-adapter")
    return _files((None, bundle.manifest.source.variant), file, index)


def whole(folder: Path, variant: str | None, needs_weights: bool = True) -> PipelineFiles:
    """The pipeline in `folder`, of any class, with `variant`'s weights where a part has them. Its index comes first."""
    if not (indexes := pipeline_indexes(folder)):
        raise InputError(f"{folder} has no {PIPELINE_INDEX}. Pass the whole pipeline's diffusers folder or Hub id.")
    index = read_json(indexes[0])
    if not (isinstance(name := index.get("_class_name"), str) and name.isidentifier()):
        raise InputError(f"{indexes[0]} is damaged: _class_name is {name!r}, expected a class. Download it again.")
    return _files((variant,), indexes[0], index, needs_weights)


def part_classes(index_file: Path) -> dict[str, str]:
    """The class of each part that a pipeline's index lists. Raises InputError if an entry is damaged.

    A part's name and its library's name are checked, since diffusers makes paths of both.
    """
    classes = {}
    for name, entry in read_json(index_file).items():
        if isinstance(entry, list) and len(entry) == 3 and entry[0] is None and isinstance(entry[2], dict):
            entry = [*(entry[2].get("type_hint") or entry[:2]), entry[2]]  # A modular pipeline had not loaded it.
        if not isinstance(entry, list) or entry[:1] == [None] or name.startswith(("_", UPSAMPLER)):
            continue
        is_setting = not any(isinstance(item, str) for item in entry)  # such as the layers that Krea 2 reads
        if is_setting and not (index_file.parent / name).is_dir():
            continue
        if is_plain_name(name) and index_file.name != PIPELINE_INDEX and is_spare_transformer(name, index_file.parent):
            continue
        if not is_plain_name(name):
            raise InputError(
                f"{index_file} has a part {name!r}, expected the name of a folder beside it. Download it again."
            )
        if len(entry) != (2 if index_file.name == PIPELINE_INDEX else 3) or not all(map(is_plain_name, entry[:2])):
            raise InputError(
                f"{index_file} is damaged: {name} is {entry}, expected [library, class]. Download it again."
            )
        classes[name] = entry[1]
    return classes


def is_model(part: Path) -> bool:
    """Whether a pipeline's subfolder is that of a part with weights, even if those were not downloaded."""
    return (part / "config.json").is_file() and not any(word in part.name for word in ("tokenizer", "processor"))


def _not_whole(path: Path) -> NoPipeline:
    return NoPipeline(f"{path} is not a whole pipeline; give --pipeline a diffusers folder with a {PIPELINE_INDEX}")


def _left_out_of(folder: Path) -> dict[str, Path]:
    """If `folder` is a bundle of some components, the source's folder for each of the others."""
    index = ComponentIndex.in_folder(folder)
    return {name: part.parent for name, part in index.left_out_folders(folder).items()} if index else {}


def _files(
    variants: Sequence[str | None], index_file: Path, index: dict[str, Any], needs_weights: bool = True
) -> PipelineFiles:
    """One set of weights for each part: the first of `variants` that suits them all, or else bf16 or fp16."""
    parts: dict[str, dict[Path, str | None]] = {}  # each part's weights, and their variants
    folder = index_file.parent
    files = [Path(index_file.name)]
    exported, elsewhere = {}, _left_out_of(folder)
    for name in [name for name in part_classes(index_file) if name != "transformer"]:
        root = elsewhere.get(name, folder)
        if is_bundle(root / name):
            exported[name] = Bundle.open(root / name)
            files.append(Path(name, "config.json"))
            continue
        if (root / name).is_dir():
            list((root / name).iterdir())  # This raises PermissionError, where `rglob` would find no files.
        part_files = [file.relative_to(root) for file in sorted((root / name).rglob("*")) if file.is_file()]
        weights = {
            file: (match := _VARIANT.search(file.name)) and match[1]
            for file in part_files
            if "safetensors" in file.name
        }
        if not part_files or (is_model(root / name) and needs_weights and not weights):
            lack = ".safetensors weights" if part_files else "files"
            raise InputError(f"{root / name} has no {lack}. Download them; only deploy --transformer-only needs none.")
        files += [file for file in part_files if file not in weights and not _OTHER_WEIGHTS.search(file.name)]
        parts |= {name: weights} if weights and needs_weights else {}

    for variant in (*variants, "bf16", "fp16"):
        if all({variant, None} & set(weights.values()) for weights in parts.values()):
            for weights in parts.values():
                taken = variant if variant in weights.values() else None
                files += [file for file, file_variant in weights.items() if file_variant == taken]
            for file in files[1:]:
                root = elsewhere.get(file.parts[0], folder)
                check_link(root / file, root)
                for shard in shard_names(root / file) if ".index." in file.name else ():
                    if file.with_name(shard) not in files:
                        raise InputError(f"{root / file} lists {shard}, which is missing. Download it again.")
            return PipelineFiles(folder, index["_class_name"], variant, files, exported, elsewhere)
    raise InputError(f"The parts of {folder} do not all have plain, bf16 or fp16 weights. Download one such set.")
