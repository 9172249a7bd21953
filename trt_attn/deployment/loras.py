"""The LoRAs of a new version: those that requests choose, and the text-encoder keys of chosen and merged LoRAs."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from trt_attn.deployment.copies import Copies
from trt_attn.deployment.served import Served
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.formats import migrations
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.repository import LORA_NAME, TEXT_TO_IMAGE, TRANSFORMER, lora_file
from trt_attn.lora import merged
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.factors import Factors
from trt_attn.lora.file import LoraFile
from trt_attn.lora.inputs import LoraInputs
from trt_attn.lora.locate import locate
from trt_attn.lora.targets import TransformerTarget
from trt_attn.lora.text_encoder import TextEncoders

log = logging.getLogger(__name__)

NamedLoras = str | Sequence[str] | Mapping[str, AnyPath]


def parse_names(given: NamedLoras) -> dict[str, str]:
    """Each name's file, folder or Hub id, from `NAME=FILE` entries or a mapping. `none` gives none."""
    if isinstance(given, Mapping):
        pairs = [(name, str(file)) for name, file in given.items()]
    else:
        entries = [given] if isinstance(given, str) else list(given)
        pairs = [] if entries == ["none"] else [tuple(str(entry).partition("=")[::2]) for entry in entries]  # type: ignore[misc]
    files: dict[str, str] = {}
    for name, file in pairs:
        if not (file and isinstance(name, str) and re.fullmatch(LORA_NAME, name)):
            raise InputError(
                f"Cannot read --lora {name!r}; use NAME=FILE, with a name of up to 64 letters, digits, _ and -."
            )
        if name in files:
            raise InputError(f"--lora names {name} twice. Give each file a name of its own.")
        files[name] = file
    return files


@dataclass
class Loras:
    inputs: LoraInputs | None
    served: dict[str, Adapter | Path] = field(default_factory=dict)  # for a kept LoRA, its stored factors' file
    encoder_keys: dict[str, LoraFile] = field(default_factory=dict)  # of the served and the merged LoRAs
    kept_keys: dict[str, Path] = field(default_factory=dict)  # the stored file of each kept LoRA's `encoder_keys`
    always_on: dict[str, float] = field(default_factory=dict)  # the scale of each merged LoRA with such keys
    has_pipeline: bool = False

    @classmethod
    def read(
        cls,
        bundle: Bundle,
        added: Mapping[str, str],
        pipeline: PipelineFiles | None,
        kept: Sequence[str] = (),
        previous: Served | None = None,
    ) -> "Loras":
        """Open and check the LoRAs. The `kept` ones come from the `previous` version, as their files may change."""
        loras = cls(LoraInputs.of(bundle.manifest), has_pipeline=pipeline is not None)
        if (added or kept) and loras.inputs is None:
            raise InputError(
                f"--lora needs a bundle with LoRA inputs, and {bundle.path} has none. "
                "Export it with --max-lora-rank 32, or give --lora none."
            )
        for name in kept:
            if previous and name not in added:
                loras._keep(name, previous)
        if added:
            loras._add(added, TransformerTarget(bundle.manifest.family()))
        for index, record in enumerate(bundle.manifest.source.loras):
            if record.text_encoder_keys:
                name = f"merged+{index}"
                loras.always_on[name] = record.scale
                if pipeline:
                    loras.encoder_keys[name] = LoraFile.open(merged.file_of(bundle, record)).text_encoder_part()
        loras._check_encoder_keys(pipeline)
        return loras

    @property
    def changes_text_encoders(self) -> bool:
        return bool(self.encoder_keys or self.always_on)

    @property
    def text_encoder(self) -> list[str]:
        """The names of the LoRAs that `text_to_image` loads into its text encoders."""
        return list(self.encoder_keys) if self.has_pipeline else []

    def _add(self, sources: Mapping[str, str], target: TransformerTarget) -> None:
        for name, source in sources.items():
            file = LoraFile.open(locate(source))
            self.served[name] = Adapter.of_transformer(file, target)
            if file.text_encoder_keys:
                self.encoder_keys[name] = file.text_encoder_part()

    def _keep(self, name: str, previous: Served) -> None:
        self.served[name] = lora_file(previous.folder, name)
        places = [_encoder_file(previous.folder, name)]
        if previous.images:
            places.append(migrations.text_encoder_keys_file(previous.images.folder, name))
        if file := next(filter(Path.is_file, places), None):
            self.encoder_keys[name] = LoraFile.open(file)
            if file == places[0]:
                self.kept_keys[name] = file

    def _check_encoder_keys(self, pipeline: PipelineFiles | None) -> None:
        """Check the text-encoder keys now. The server would otherwise find a fault only as it loads the version."""
        if not self.changes_text_encoders:
            return
        if pipeline is None:
            log.warning(
                "This version has no %s, so its clients must apply the text-encoder keys of the LoRAs %s.",
                *(TEXT_TO_IMAGE, ", ".join(self.encoder_keys | self.always_on)),
            )
            return
        with pipeline.readable() as folder:
            encoders = TextEncoders.without_weights(pipeline.class_name, folder)
        for name, file in self.encoder_keys.items():
            if name not in self.always_on:
                if fixed := sorted(encoders.factors(file).keys() & pipeline.exported):
                    raise InputError(
                        f"The LoRA {name} changes {fixed[0]}, which is a fixed graph in this bundle. Leave "
                        f"{fixed[0]} out of export's --components, or merge the LoRA with export --lora."
                    )
                continue
            for adapter in encoders.adapters(file).values():
                for update in chain.from_iterable(adapter.updates.values()):
                    update.changes()(slice(1))  # Reading its factors refuses NaN.

    def write(self, scratch: Path, copies: Copies) -> None:
        """Write the new LoRAs into `scratch`, one at a time, and add the kept ones to `copies`.

        Raises InputError for one that the graph cannot take.
        """
        for name, source in self.served.items():
            factors, file = self._factors(name, source), lora_file(scratch / TRANSFORMER, name)
            if isinstance(source, Path):
                copies.sources[file] = source
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                factors.save(file)
        for name, keys in self.encoder_keys.items():
            # A later version may have a pipeline, even if this one has none.
            files = [_encoder_file(scratch / TRANSFORMER, name)] if name in self.served else []
            files += [lora_file(scratch / TEXT_TO_IMAGE, name)] if self.has_pipeline else []
            for file in files:
                if name in self.kept_keys:
                    copies.sources[file] = self.kept_keys[name]
                else:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    keys.save(file)
            keys.check_unchanged()

    def _factors(self, name: str, source: Adapter | Path) -> Factors:
        assert self.inputs is not None
        if isinstance(source, Adapter):
            factors = Factors.of(source, self.inputs.layers)
            source.file.check_unchanged()
            self.inputs.check([(factors, 1)], f"The LoRA {name}")
            return factors
        factors = Factors.read(source)
        remedy = f"Give it again as --lora {name}=FILE, or give --remove-lora {name}."
        if layer := self.inputs.misfit(factors):
            raise InputError(f"The LoRA {name} of the last version does not fit this model's {layer}. {remedy}")
        self.inputs.check([(factors, 1)], f"The LoRA {name}, which stays until --remove-lora {name},")
        return factors


def _encoder_file(version: Path, name: str) -> Path:
    """The file of a LoRA's text-encoder keys in a version of `transformer`. It cannot clash: no LoRA name has a dot."""
    return lora_file(version, f"{name}.text_encoder")
