"""The LoRAs that a version was deployed with, and a request's choice among them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError
from trt_attn.formats.repository import PipelineConfig, lora_file
from trt_attn.lora import text_encoder
from trt_attn.lora.factors import Factors
from trt_attn.lora.file import LoraFile
from trt_attn.lora.inputs import LoraInputs, Selection

_MAX_BYTES = 4096


def parse_choice(text: bytes, deployed: Sequence[str]) -> dict[str, float]:
    """Parse `NAME[:SCALE],...` into scales by name. Raises InputError for a bad name or scale.

    The names come in the order of `deployed`, so that the request's order cannot change the result's bits.
    """
    if len(text) > _MAX_BYTES:
        raise InputError(f"lora has {len(text):,} bytes; the limit is {_MAX_BYTES:,}.")
    words = text.decode(errors="replace")
    chosen = dict[str, float]()
    for word in words.split(",") if words.strip() else ():
        name, has_scale, scale = map(str.strip, word.partition(":"))
        if name not in deployed or name in chosen:
            problem = "twice" if name in chosen else f"but this version has {', '.join(deployed) or 'none'}"
            raise InputError(f"lora names {name[:80]!r}, {problem}. Write it as NAME[:SCALE],NAME[:SCALE].")
        try:
            chosen[name] = float(scale) if has_scale else 1.0
        except ValueError:
            chosen[name] = math.nan
        if not math.isfinite(chosen[name]):
            raise InputError(f"lora gives {name} the scale {scale[:80]!r}; use a number, like {name}:0.8.")
    return {name: chosen[name] for name in deployed if chosen.get(name)}


class DeployedLoras:
    """A version's LoRAs. Their factors stay with the step, so a request carries only names and scales."""

    def __init__(self, version: Path, names: Sequence[str], for_second: Sequence[str] = ()) -> None:
        """`version` is a folder of `transformer`. `for_second` are those of `names` that change `transformer_2`."""
        self.names, self._for_second = names, for_second
        self._factors = {name: Factors.read(lora_file(version, name)) for name in names}
        for factors in self._factors.values():
            _ = factors.largest  # Cache this now: it reads every weight, which no request should wait for.

    def by_transformer(self, choice: dict[str, float]) -> list[dict[str, float]]:
        """The first transformer's share of a choice and then, if any LoRA is for it, the second's."""
        first = {name: scale for name, scale in choice.items() if name not in self._for_second}
        second = {name: scale for name, scale in choice.items() if name in self._for_second}
        return [first, second] if self._for_second else [first]

    def check(self, inputs: LoraInputs | None, choice: dict[str, float]) -> Selection:
        """Return the chosen factors and scales. Raises InputError if together they do not fit the graph's inputs."""
        selection = [(self._factors[name], scale) for name, scale in choice.items()]
        if inputs:
            inputs.check(selection, f"lora {' with '.join(choice)}")
        return selection

    def apply(self, model: Any, choice: dict[str, float]) -> None:
        """`model` is a `Step`, or a loaded transformer."""
        if self.names:
            model.set_loras(self.check(model.lora_inputs, choice))


class EncoderLoras:
    """The keys for text encoders in a version's LoRAs, loaded into its pipeline."""

    def __init__(self, pipe: Any, version: Path, settings: PipelineConfig) -> None:
        """`version` is a folder of `text_to_image`. A LoRA with a scale was merged at export, and is merged here."""
        scales = settings.loras
        files = {name: LoraFile.open(lora_file(version, name)) for name in scales}
        merged = [(files[name], scale) for name, scale in scales.items() if scale is not None]
        text_encoder.merge(pipe, merged, settings.exported)
        self._encoders = text_encoder.TextEncoders.of(pipe)
        for name, scale in scales.items():
            if scale is None:
                self._encoders.add(_peft_name(name), self._encoders.factors(files[name]))

    def apply(self, choice: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
        """Switch to the chosen LoRAs. Returns those that change a text encoder, with their scales."""
        self._encoders.activate({_peft_name(name): scale for name, scale in choice.items()})
        loaded = self._encoders.adapter_names
        return tuple((name, scale) for name, scale in choice.items() if _peft_name(name) in loaded)


def _peft_name(name: str) -> str:
    """PEFT keeps adapters as attributes of a ModuleDict, which already has `pop`, `train` and many more."""
    return f"served-{name}"
