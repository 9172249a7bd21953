"""The models of a source pipeline, other than its transformers: their classes, configurations and checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trt_attn.errors import InputError, first_line
from trt_attn.exporter.checkpoint import Checkpoint, pipeline_files
from trt_attn.exporter.checkpoint.component import open_component
from trt_attn.families.weightless import weightless_model
from trt_attn.formats.bundle import GRAPHS, AnyPath, Bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.tensor_files import read_json
from trt_attn.lora import merged, text_encoder
from trt_attn.lora.file import LoraFile
from trt_attn.lora.text_encoder import TextEncoders
from trt_attn.lora.updates import Update

CONFIG = "config.json"


class SourcePipeline:
    def __init__(
        self, folder: Path, variant: str | None, loras: Sequence[tuple[Path, float]], needs_weights: bool = True
    ) -> None:
        """`loras` are to be merged into the text encoders. Raises InputError unless `folder` is a whole pipeline."""
        self.files = pipeline_files.whole(folder, variant, needs_weights)
        self._loras = loras
        self._classes = pipeline_files.part_classes(folder / self.files.files[0])
        self.models = [name for name in self._classes if name != TRANSFORMER and pipeline_files.is_model(folder / name)]

    def class_name(self, name: str) -> str:
        return self._classes[name]

    def transformer_class(self) -> str | None:
        return self._classes.get(TRANSFORMER)

    def config(self, name: str) -> dict[str, Any]:
        return pipeline_files.without_local_paths(read_json(self.files.folder / name / CONFIG))

    def model(self, name: str, dtype: torch.dtype) -> Any:
        """The component, with its parameters on the meta device. Raises InputError if its library rejects it."""
        config = self.config(name)
        try:
            model = weightless_model(self.class_name(name), config, dtype)
        except Exception as error:  # The errors of diffusers and transformers share no base class.
            file = self.files.folder / name / CONFIG
            raise InputError(f"Cannot build {name} from {file} ({first_line(error)}).") from error
        for part in model.modules():  # No pipeline reads a K/V cache, and blocks that fill one trace one by one.
            if getattr(getattr(part, "config", None), "use_cache", False):
                part.config.use_cache = False
        return model

    def checkpoint(self, name: str) -> Checkpoint:
        """The component's weights, with the LoRAs' changes to them."""
        model = self.model(name, torch.float32)
        checkpoint = open_component(self.files.folder / name, self.files.variant, model, self.config(name))
        return replace(checkpoint, updates=self._updates(name)) if name in text_encoder.NAMES else checkpoint

    def _updates(self, name: str) -> dict[str, list[Update]]:
        names = [encoder for encoder in self.models if self._loras and encoder in text_encoder.NAMES]
        encoders = TextEncoders(self.files.class_name, {key: self.model(key, torch.float32) for key in names})
        updates = defaultdict[str, list[Update]](list)
        for path, scale in self._loras:
            adapter = encoders.adapters(LoraFile.open(path), scale).get(name)
            for tensor, tensor_updates in adapter.updates.items() if adapter else ():
                updates[tensor] += tensor_updates
        return dict(updates)


def behind(graph: Bundle, source: AnyPath | None = None) -> tuple[Callable[[torch.dtype], nn.Module], Checkpoint]:
    """The module that a learned graph replaces, for any dtype and without weights, and that module's checkpoint.

    `source` is the pipeline's folder or a transformer's checkpoint, if it has moved. Raises InputError if the graph is
    not inside its pipeline's bundle, which has the merged LoRAs, or if the source is missing.
    """
    path = graph.path.resolve()
    first = Bundle.open(path.parents[1], strict=False) if path.parent.name == GRAPHS else graph
    if first.manifest.is_transformer:
        location = first.source if source is None else source
        return first.manifest.family().model, Checkpoint.behind(first, location, merged.stored(first))
    for folder in (path, *path.parents[:2]):
        if (index := ComponentIndex.in_folder(folder.parent)) and folder.name in index.exported:
            break
    else:
        raise InputError(f"{graph.path} is no longer inside the bundle of its pipeline. Move it back.")
    top = Bundle.open(folder.parent, strict=False)
    location = top.path / index.source if source is None else Path(source).expanduser()
    pipeline = SourcePipeline(location, index.variant, merged.stored(top))
    submodule = graph.manifest.source.submodule
    checkpoint = pipeline.checkpoint(folder.name).inside(submodule)
    return lambda dtype: pipeline.model(folder.name, dtype).get_submodule(submodule), checkpoint
