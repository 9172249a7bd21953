"""The components of a bundle. Each of their graphs is a bundle of its own, so every step takes it as it is.

model.onnx, manifest.json, ...         the transformer
components.json                        what else is here
model_index.json, scheduler/, ...      copied from the pipeline
text_encoder/, transformer_2/          config.json, and one bundle
vae/                                   config.json, and the bundles encoder/ and decoder/
"""

from dataclasses import dataclass
from pathlib import Path

from trt_attn.formats.bundle import Bundle
from trt_attn.formats.component_index import ComponentIndex

TRANSFORMER = "transformer"


@dataclass(frozen=True)
class Component:
    name: str  # in the pipeline
    class_name: str
    folder: Path
    graphs: dict[str, Bundle]  # by the path of the submodule that each replaces; "" is the whole component


def components(bundle: Bundle) -> dict[str, Component]:
    """The exported components by name, the transformer first. Raises InputError if one is missing or damaged."""
    source = bundle.manifest.source
    found = {TRANSFORMER: Component(TRANSFORMER, source.family or source.module, bundle.path, {"": bundle})}
    index = ComponentIndex.in_folder(bundle.path)
    for name, record in index.exported.items() if index else ():
        folder = bundle.path / name
        opened = {path: Bundle.open(folder / path, bundle.strict) for path in record.graphs}
        found[name] = Component(name, record.class_name, folder, opened)
    return found


def graphs(bundle: Bundle) -> dict[str, Bundle]:
    """Every graph by its path in the pipeline, such as `transformer`, `text_encoder` or `vae.decoder`."""
    return {
        f"{name}.{path}" if path else name: graph
        for name, component in components(bundle).items()
        for path, graph in component.graphs.items()
    }
