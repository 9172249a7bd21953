"""What `load` returns for the bundle of a module, or of a model of diffusers or transformers."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file
from torch import nn

from trt_attn.errors import InputError
from trt_attn.families.block_runs import BlockRuns, resolved
from trt_attn.families.hollow import hollow_model
from trt_attn.formats import digests
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.formats.call_forms import Form, call_form, what_is_new
from trt_attn.formats.nested import decoded
from trt_attn.ops import dtypes
from trt_attn.runtime.graphs import Graph, Graphs, WholeForward
from trt_attn.runtime.weightless import Weightless, refusing
from trt_attn.skipping.config import ForecastConfig
from trt_attn.skipping.model import enable_forecast


class Module(Weightless):
    """Takes the arguments that the module was exported with, and returns what the module returned."""

    def __init__(self, bundle: Bundle, graphs: Sequence[Graph]) -> None:
        super().__init__()
        self._graphs = Graphs(graphs)
        self._place(bundle.manifest.source.module, bundle.manifest.options.dtype, *(graph.step for graph in graphs))

    def _parameter_names(self) -> Sequence[str]:
        return self._graphs.graphs[0].route.call.positional

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._graphs(*args, **kwargs)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def text_model(self) -> NoReturn:
        """diffusers looks for this attribute before it loads a LoRA into a text encoder."""
        raise InputError(
            f"This LoRA also changes the text encoder, but that {self.exported_class} is a bundle, so "
            "only the transformer has it. Keep the PyTorch text encoder, or fuse the LoRA into it before export."
        )


@refusing(
    "Fuse the LoRA into the PyTorch model, and export that.",
    *("add_adapter", "load_adapter", "load_lora_adapter"),
)
@refusing("Change the PyTorch model, and export that.", "set_attn_processor", "resize_token_embeddings", "generate")
class Component(Weightless):
    """A mixin of a model's own class, in which graphs replace the forward, some submodules or runs of blocks."""

    _graphs: WholeForward | None = None  # for the model's own forward
    _runs: BlockRuns | None = None
    _call_forms: Sequence[Form] = ()
    longest_side: int | None = None  # of an image that a VAE's engines take whole

    def enable_cache(self, config: Any) -> None:
        if not isinstance(config, ForecastConfig):
            raise InputError(f"This bundle cannot honour a {type(config).__name__}. Use a trt_attn.ForecastConfig.")
        enable_forecast(self, config)

    def disable_cache(self) -> None:
        """Nothing is on. A model that forecasts has another method of this name."""


def load_component(bundle: Bundle, graphs: Sequence[Graph]) -> Component:
    """Build the exported class from its config, with only the weights that stay in PyTorch."""
    record, file = bundle.manifest.source.component, bundle.path / PYTORCH_WEIGHTS
    assert record is not None
    if record.weights and not (file.is_file() and digests.of_file(file) == record.weights):
        raise InputError(f"{file} is missing, or has changed since the export. Copy the bundle again, or export again.")
    # safetensors maps the file, which a later copy into the bundle could change under the model.
    outside = {name: x.clone() for name, x in load_file(file).items()} if record.weights else {}
    returns = {path: decoded(names, str) for graph in graphs for path, names in graph.route.blocks.items()}
    parts = list(returns or dict.fromkeys(graph.submodule for graph in graphs))
    model = hollow_model(record.class_name, record.config, dtypes.to_torch(record.dtype), parts, outside)
    model.to(graphs[0].step.device)
    model.__class__ = _component_class(model.__class__)
    model._place(record.class_name, record.dtype, *(graph.step for graph in graphs))
    _refuse_changes(model, parts, record.processors)
    if graphs[0].ranges and graphs[0].ranges.is_sliced:
        model.enable_slicing()
        model.longest_side = min((side for graph in graphs for side in graph.longest_sides()), default=None)
    if returns:
        convert = bundle.manifest.family().block_arguments if bundle.manifest.is_transformer else dict
        model._call_forms = record.call_forms
        model._runs = BlockRuns(model, returns, Graphs(graphs).run_blocks, convert)
    elif parts == [""]:
        model._graphs = WholeForward(Graphs(graphs), record.unread, record.output_fields)
    else:
        for path in parts:
            model.get_submodule(path).forward = Graphs([graph for graph in graphs if graph.submodule == path])
    return model


def _refuse_changes(model: nn.Module, parts: Sequence[str], processors: Mapping[str, str]) -> None:
    """A hook, a new processor or a new layer would do nothing among layers that no longer run."""
    from trt_attn.runtime import outline  # This loads diffusers, which `import trt_attn` need not.

    for prefix in parts:
        for path, layer in (part := model.get_submodule(prefix)).named_modules(prefix=prefix):
            layer._diffusers_hook = outline.RefusingRegistry(layer, is_called=layer is part)
            outline.refuse_replacements(layer, processors.get(path))
            if layer is not part:
                vars(layer).update(dict.fromkeys(("register_forward_hook", "register_forward_pre_hook"), _refuse_hook))


def _refuse_hook(*_: Any, **__: Any) -> NoReturn:
    raise InputError("This layer is part of a bundle's graph, so a hook on it would never run. Use the PyTorch model.")


@cache
def _component_class(original: Any) -> type:
    """A subclass under the original's name, by which diffusers and transformers look things up."""

    @wraps(original.forward)  # A modular pipeline passes only the arguments in the signature.
    def forward(model: Component, *args: Any, **kwargs: Any) -> Any:
        if model._graphs:
            return model._graphs(*args, **kwargs)
        if not model._runs:
            return original.forward(model, *args, **kwargs)
        try:
            with model._runs.calling():
                return resolved(original.forward(model, *args, **kwargs))
        except InputError as refusal:  # It names an argument of a block, which the caller has never seen.
            arguments = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
            if cause := what_is_new(call_form(model, arguments), model._call_forms):
                raise InputError(f"{cause}{refusal}") from refusal
            raise

    return type(original.__name__, (Component, original), {"__module__": original.__module__, "forward": forward})
