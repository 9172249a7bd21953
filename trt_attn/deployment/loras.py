"""The LoRAs of a new version: those that requests choose, and the text-encoder halves of those and of merged ones."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.lora import Lora
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.exporter.families import exporter_for
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.repository import LORA_NAME, TEXT_TO_IMAGE, TRANSFORMER, lora_file
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.factors import Factors
from trt_attn.lora.inputs import LoraInputs
from trt_attn.lora.text_encoder import TextEncoderLora

log = logging.getLogger(__name__)

NamedLoras = str | Sequence[str] | Mapping[str, AnyPath]


def parse_names(given: NamedLoras) -> dict[str, str]:
    """Each name's absolute path, from `NAME=FILE` entries or a mapping. `none` gives none."""
    if isinstance(given, Mapping):
        pairs = [(name, str(file)) for name, file in given.items()]
    else:
        entries = [given] if isinstance(given, str) else list(given)
        pairs = [] if entries == ["none"] else [tuple(str(each).partition("=")[::2]) for each in entries]  # type: ignore[misc]
    files: dict[str, str] = {}
    for name, file in pairs:
        if not (file and isinstance(name, str) and re.fullmatch(LORA_NAME, name)):
            raise InputError(
                f"Cannot read --lora {name!r}; use NAME=FILE, with a name of up to 64 letters, digits, _ and -."
            )
        if name in files:
            raise InputError(f"--lora names {name} twice. Give each file a name of its own.")
        files[name] = str(Path(file).expanduser().absolute())
    return files


@dataclass
class Loras:
    inputs: LoraInputs | None
    served: dict[str, Adapter] = field(default_factory=dict)
    text_encoder: dict[str, TextEncoderLora] = field(default_factory=dict)
    always_on: dict[str, float] = field(default_factory=dict)  # the scales of those whose other half was merged

    @classmethod
    def read(cls, bundle: Bundle, files: Mapping[str, str], pipeline: PipelineFiles | None) -> "Loras":
        """The files may have been kept from the last version, so each remedy includes leaving them out."""
        manifest, found = bundle.manifest, cls(LoraInputs.of(bundle.manifest))
        if files and found.inputs is None:
            raise InputError(
                f"--lora needs a bundle with LoRA inputs, and {bundle.path} has none. "
                "Export it with --max-lora-rank 32, or give --lora none."
            )
        if files:
            family = exporter_for(manifest.source.config)
            shapes = {name: tuple(x.shape) for name, x in family.model().state_dict().items()}
        for name, file in files.items():
            if not Path(file).is_file():
                raise InputError(
                    f"The LoRA {name} is not at {file}. Give each again as --lora NAME=FILE, or --lora none."
                )
            found.served[name] = Lora(Path(file), 1).read(family, shapes)
            found._add_text_encoder(name, Path(file), pipeline)
        for index, merged in enumerate(manifest.source.loras):
            if merged.text_encoder_keys and pipeline:
                if not (path := bundle.path / merged.path).is_file():
                    raise InputError(
                        f"The merged LoRA {path} is gone, and {TEXT_TO_IMAGE} needs its text encoder's keys. "
                        "Put it back, or give --transformer-only."
                    )
                if found._add_text_encoder(name := f"merged+{index}", path, pipeline):
                    found.always_on[name] = merged.scale
        return found

    def _add_text_encoder(self, name: str, path: Path, pipeline: PipelineFiles | None) -> bool:
        own = TextEncoderLora.read(path, pipeline.class_name if pipeline else None)
        if own.others:
            reason = "diffusers has no loader for them" if pipeline else f"this version has no {TEXT_TO_IMAGE}"
            log.warning(
                "%d tensors of %s for a text encoder, such as %s, are not applied: %s.",
                *(len(own.others), path.name, own.others[0], reason),
            )
        if own.tensors:
            self.text_encoder[name] = own
        return bool(own.tensors)

    def write(self, scratch: Path) -> None:
        """One at a time. Raises InputError for one that the graph cannot take."""
        for name, adapter in self.served.items():
            assert self.inputs is not None
            self.inputs.check([(factors := Factors.of(adapter, self.inputs.layers), 1)], f"The LoRA {name}")
            (file := lora_file(scratch / TRANSFORMER, name)).parent.mkdir(parents=True, exist_ok=True)
            factors.save(file)
        for name, own in self.text_encoder.items():
            (file := lora_file(scratch / TEXT_TO_IMAGE, name)).parent.mkdir(parents=True, exist_ok=True)
            own.save(file)
