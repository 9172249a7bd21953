"""A checkpoint as diffusers would see it, whatever its files look like, read one piece at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import config as configs
from trt_attn.exporter.checkpoint import (
    gguf_file,
    ip_adapters,
    nvfp4_layout,
    qkv_order,
    quantized,
    single_file,
    sources,
)
from trt_attn.exporter.checkpoint.lora import Lora, LoraSpec
from trt_attn.exporter.checkpoint.quantized import Quantized
from trt_attn.families import family_for, ip_adapter
from trt_attn.families.naming import ALL_ROWS
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.paths import checkpoint_files
from trt_attn.formats.tensor_files import Stored, Weight, read_header
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.updates import Update
from trt_attn.ops import dtypes
from trt_attn.quantization import QuantizedWeight

log = logging.getLogger(__name__)

_CHUNK = 1 << 20  # elements; few enough to stay in the cache between reading, checking and writing


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: dict[str, Any]
    tensors: dict[str, Weight]
    variant: str | None
    loras: list[Lora]
    updates: Mapping[str, list[Update]]
    adapters: list[Adapter]  # what was read from each of the LoRAs
    original_tensors: dict[str, Stored]  # a single file's, before they were renamed
    given_config: dict[str, Any]
    ip_adapter_files: list[Path]

    @classmethod
    def open(
        cls,
        source: AnyPath,
        variant: str | None = None,
        loras: Sequence[LoraSpec] = (),
        given_config: Mapping[str, Any] | None = None,
        ip_adapter_files: Sequence[Path] = (),
        pipeline_config: Mapping[str, Any] | None = None,
    ) -> "Checkpoint":
        """Open `source`, which is a model's or a pipeline's folder, a single file or a Hub id.

        A single file takes what it cannot show from `pipeline_config`, that of its pipeline's own transformer.
        """
        parsed_loras = [Lora.parse(spec) for spec in loras]
        overrides = dict(given_config or {})
        located = sources.locate(source, variant)
        stored, metadata = read_headers(located.files)
        layout = overrides.get(nvfp4_layout.SETTING)
        if located.config is None:
            family, stored = single_file.transformer_in(located.path, stored)
            markers = single_file.take_markers(family, stored)
            original = quantized.with_scales(stored, metadata, layout)
            tensors = single_file.renamed(family, original)
            shapes = {name: weight.shape for name, weight in tensors.items()}
            header = metadata[located.path]
            if pipeline_config:
                overrides = configs.borrowed(located.path, family, shapes, header, dict(pipeline_config)) | overrides
            config = configs.of_single_file(located.path, family, shapes, markers, header, overrides)
            qkv_order.check(family, original, config)
        else:
            original = {}
            quantized.refuse_other_layouts(stored)
            scaled = quantized.with_scales(stored, metadata, layout, "quantization_config" in located.config)
            tensors = {name: tensor.select(ALL_ROWS) for name, tensor in scaled.items()}
            config = configs.of_folder(located.path, located.config, overrides)
        config.pop(ip_adapter.CONFIG_KEY, None)
        tensors |= ip_adapters.read(ip_adapter_files, family_for(config), tensors)
        if described := ip_adapters.described(family_for(config), tensors):
            config[ip_adapter.CONFIG_KEY] = described
        exporter = family_for(config)
        shapes = {name: weight.shape for name, weight in tensors.items()}
        adapters = [lora.read(exporter, shapes) for lora in parsed_loras]
        updates = defaultdict[str, list[Update]](list)
        for adapter in adapters:
            for name, tensor_updates in adapter.updates.items():
                updates[name] += tensor_updates
        if (name := exporter.resizable_input) in updates:
            width = max(update.columns for update in updates[name])
            updates[name] = [replace(update, columns=width) for update in updates[name]]
            if width > shapes[name][1]:
                log.info("A LoRA widens the model's input from %d channels to %d.", shapes[name][1], width)
                tensors[name] = replace(tensors[name], padding=width - shapes[name][1])
                config = config | {"in_channels": width, "out_channels": config.get("out_channels") or shapes[name][1]}
        return cls(
            located.path,
            config,
            tensors,
            located.variant,
            parsed_loras,
            dict(updates),
            adapters,
            original,
            overrides,
            list(ip_adapter_files),
        )

    @classmethod
    def behind(cls, bundle: Bundle, source: AnyPath, loras: Sequence[LoraSpec]) -> "Checkpoint":
        """Open `source` with the variant, configuration and IP-Adapters that the bundle was exported with."""
        recorded = bundle.manifest.source
        variant = None if Path(source).is_file() else recorded.variant
        return cls.open(source, variant, loras, recorded.given_config, bundle.ip_adapter_files())

    def inside(self, submodule: str) -> "Checkpoint":
        """The checkpoint of one submodule, with names that are relative to it."""
        prefix = submodule and f"{submodule}."
        tensors = {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}
        updates = {name.removeprefix(prefix): x for name, x in self.updates.items() if name.startswith(prefix)}
        return replace(self, tensors=tensors, updates=updates)

    def files(self) -> list[Path]:
        """The files that the checkpoint reads, and the other files of its pipeline."""
        shards = {part.file for weight in self.tensors.values() for part in weight.parts}
        return [*shards, *checkpoint_files(self.path, [path for path, _ in self.loras])]

    def check_against(self, expected: Mapping[str, Sequence[int]], ignored: Collection[str] = ()) -> None:
        """Raise InputError unless the tensors and their shapes are exactly those `expected`.

        Extra tensors are allowed if a word of their name is in `ignored`.
        """
        advice = "The weights do not match config.json; download both again."
        if self.path.is_file():
            advice = f"It is not a plain {self.config['_class_name']}; download it again, or use a diffusers folder."
        if self.given_config:
            advice = "Check that --config describes this checkpoint."
        for name, shape in expected.items():
            if name not in self.tensors:
                raise InputError(f"{self.path} has no tensor {name}. {advice}")
            if (actual := self.tensors[name].shape) != tuple(shape):
                stored = self.tensors[name].parts[0]
                if stored.file in self.ip_adapter_files:
                    advice = "Use an IP-Adapter that was trained for this model."
                where = stored if stored.name == name else f"{name}, from {stored},"
                raise InputError(f"{where} has shape {list(actual)}, expected {list(shape)}. {advice}")
        if extra := sorted(name for name in self.tensors.keys() - expected if not set(name.split(".")) & {*ignored}):
            raise InputError(f"{self.path} has {len(extra)} tensors that the model lacks, such as {extra[0]}. {advice}")

    def dtype(self, names: Collection[str]) -> str:
        """The dtype of the named tensors. Quantised tensors count as bf16, unless all the rest are fp16."""
        model_names = (name for name in names if self.tensors[name].parts[0].file not in self.ip_adapter_files)
        examples = {self.tensors[name].parts[0].computes_in: name for name in model_names}
        wide = [dtype for dtype in examples if dtype]
        if len(wide) < len(examples):
            return "fp16" if wide == [torch.float16] else "bf16"
        if len(wide) > 1:
            mix = " and ".join(f"{examples[dtype]} is {dtypes.name_of(dtype)}" for dtype in wide)
            raise InputError(f"{self.path} mixes dtypes: {mix}. Choose one for all with --dtype.")
        return dtypes.name_of(wide[0])

    def chunks(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Yield the tensor's rows in order, in `dtype`, with its LoRAs merged in fp32.

        Raises InputError if a value is not finite.
        """
        merges = [update.start(self.base_runs) for update in self.updates.get(name, ())]
        done = 0
        for stored in self.base_runs(name):
            chunk = stored
            place = slice(done, done + len(stored))
            done = place.stop
            if merges and _finite(stored):
                chunk = base = stored.float().view(len(stored), -1)
                for merge in merges:
                    chunk = merge(chunk, base, place)
            if not _finite(converted := chunk.to(dtype).view(stored.shape)):
                raise InputError(
                    f"{name} reaches {chunk.abs().max().item():.3g}{' with its LoRAs' * bool(merges)}, "
                    f"which overflows {dtypes.name_of(dtype)}. Choose a wider --dtype."
                    if _finite(stored)
                    else f"{self.tensors[name].parts[0]} holds NaN or Inf. Download the checkpoint again."
                )
            yield converted

    def base_runs(self, name: str) -> Iterator[torch.Tensor]:
        """Yield the tensor's rows in order, without its LoRAs and without checking the values."""
        weight = self.tensors[name]
        for part in weight.parts:
            for run in part.runs(max(1, _CHUNK // math.prod(part.shape[1:]))):
                yield torch.nn.functional.pad(run, (0, weight.padding)) if weight.padding else run

    def tensor(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return torch.cat(list(self.chunks(name, dtype)))

    def stored_quantized(self, name: str) -> QuantizedWeight | None:
        """The weight's stored codes and scales, without its LoRAs, or None if a bundle cannot hold them as they are."""
        parts = [part.weight() for part in self.tensors[name].parts if isinstance(part, Quantized)]
        return QuantizedWeight.cat(parts) if parts else None

    def stored_format(self, name: str) -> str | None:
        """The format of the weight that `stored_quantized` returns."""
        return part.format if isinstance(part := self.tensors[name].parts[0], Quantized) else None


def _finite(values: torch.Tensor) -> bool:
    """NaN and the infinities have the largest bit patterns of each sign, and integers compare several times faster."""
    size, bits = values.itemsize, values.view(torch.uint8).numpy()
    positive, negative = (
        torch.tensor([math.inf, -math.inf], dtype=values.dtype).view(torch.uint8).numpy().view(f"u{size}")
    )
    return bool(bits.view(f"i{size}").max() < int(positive) and bits.view(f"u{size}").max() < negative)


def read_headers(files: Sequence[Path]) -> tuple[dict[str, Stored], dict[Path, dict[str, str]]]:
    """The tensors of all the files, and each file's metadata."""
    tensors, metadata = dict[str, Stored](), {}
    for file in files:
        file_tensors, metadata[file] = (
            (gguf_file.read_tensors(file), {}) if gguf_file.is_gguf(file) else read_header(file)
        )
        tensors |= file_tensors
    return tensors, metadata
