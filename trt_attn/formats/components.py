"""The components of a bundle. Each is a bundle of its own, so every step takes it as it is.

model.onnx, manifest.json, ...         the transformer
components.json                        what else is here
model_index.json, scheduler/, ...      copied from the pipeline
text_encoder/, vae/, transformer_2/    config.json and a bundle
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.formats.bundle import Bundle, is_bundle
from trt_attn.formats.component_index import INDEX, ComponentIndex
from trt_attn.formats.paths import pipeline_indexes

TRANSFORMER = "transformer"
TRANSFORMERS = (TRANSFORMER, "transformer_2")  # Wan 2.2 has both.
FP32_FOR_VIDEO = ("vae", "image_encoder")  # as in diffusers' examples


@dataclass(frozen=True)
class Component:
    name: str  # in the pipeline
    class_name: str
    bundle: Bundle

    @property
    def folder(self) -> Path:
        return self.bundle.path


def components(bundle: Bundle) -> dict[str, Component]:
    """The exported components by name, the transformer first. Raises InputError if one is missing or damaged."""
    source = bundle.manifest.source
    found = {TRANSFORMER: Component(TRANSFORMER, source.family or source.module, bundle)}
    index = ComponentIndex.in_folder(bundle.path)
    if index is None and pipeline_indexes(bundle.path) and any(map(is_bundle, bundle.path.glob("*/"))):
        raise InputError(f"{bundle.path / INDEX} is missing or damaged. Copy the bundle again, or export it again.")
    for name, class_name in index.exported.items() if index else ():
        found[name] = Component(name, class_name, Bundle.open(bundle.path / name, bundle.strict))
    return found


def graphs(bundle: Bundle) -> dict[str, Bundle]:
    """Every graph by what it replaces, such as `transformer`, `vae.decoder`, or `vae.decoder#2` for another call."""
    found = {}
    counts: Counter[str] = Counter()
    for name, component in components(bundle).items():
        for graph in component.bundle.graphs():
            path = ".".join(filter(None, (name, graph.manifest.source.submodule)))
            counts[path] += 1
            found[path if counts[path] == 1 else f"{path}#{counts[path]}"] = graph
    return found
