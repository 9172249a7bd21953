"""Which LoRAs a new version serves: those of the served version, with what `deploy` is told to add and remove."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trt_attn.deployment.loras import NamedLoras, parse_names
from trt_attn.deployment.served import Served
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import TRANSFORMERS
from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.lora.inputs import LoraInputs

_SECOND = TRANSFORMERS[1]
_FOR_SECOND = f"{_SECOND}="


@dataclass(frozen=True)
class LoraChanges:
    added: dict[str, str]  # the file for each name, which replaces any served LoRA of that name
    kept: list[str]
    names: list[str]  # Added and kept. LoRAs are summed in this order, so it stays as it was.
    for_second: list[str]  # those given as `NAME=transformer_2=FILE`

    @classmethod
    def of(cls, lora: NamedLoras | None, remove_lora: str | Sequence[str] | None, served: Served | None) -> Self:
        """Read `--lora` and `--remove-lora`. Raises InputError for a removed name that is not served, or is added."""
        before = (served.deployment.loras if served else None) or []
        added = {} if lora is None else parse_names(lora)
        removed = [remove_lora] if isinstance(remove_lora, str) else list(remove_lora or ())
        for name in removed:
            if name in list(added):
                raise InputError(f"--lora and --remove-lora both name {name}. To replace it, give only --lora.")
            if name not in before:
                raise InputError(
                    f"--remove-lora names {name!r}, but the served version has {', '.join(before) or 'no LoRA'}. "
                    "Correct it, or leave it out."
                )
        removes_all = lora in ("none", ["none"], ("none",))
        remaining = [] if removes_all else [name for name in before if name not in removed]
        kept = [name for name in remaining if name not in added]
        for_second = [name for name in kept if served and name in served.deployment.second_loras]
        for_second += [name for name, file in added.items() if file.startswith(_FOR_SECOND)]
        added = {name: file.removeprefix(_FOR_SECOND) for name, file in added.items()}
        return cls(added, kept, list(dict.fromkeys([*remaining, *added])), for_second)

    def check_second(self, bundle: Bundle, pipeline: PipelineFiles | None) -> None:
        """Raises InputError unless the pipeline's second transformer takes LoRAs as the bundle does, where one must."""
        second = pipeline.exported.get(_SECOND) if pipeline else None
        if self.for_second and not (second and LoraInputs.of(second.manifest) == LoraInputs.of(bundle.manifest)):
            raise InputError(
                f"The LoRA {self.for_second[0]} is for {_SECOND}, which this version does not have with LoRA inputs. "
                f"Export with --components {_SECOND} and --max-lora-rank, or leave that LoRA out."
            )

    def incomplete(self, served: Served | None, has_pipeline: bool) -> list[str]:
        """The kept LoRAs whose text-encoder keys may be lost. Raises InputError if a pipeline would need the keys."""
        if served is None:
            return []
        names = [name for name in self.kept if name in served.deployment.incomplete_loras]
        if names and has_pipeline:
            raise InputError(
                f"The LoRAs {', '.join(names)} were stored without any text-encoder keys, which {TEXT_TO_IMAGE} "
                "would need. Give each again as --lora NAME=FILE, or give --lora none."
            )
        return names
