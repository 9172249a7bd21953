"""Exports a module from its example calls: whole, by its submodules, or as PyTorch around runs of its blocks."""

import inspect
import json
import logging
import shutil
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trt_attn.errors import InputError, TraceError, TrtAttnError
from trt_attn.exporter.arguments import by_name, marked_axes
from trt_attn.exporter.calibration import Calibration
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.component import runs
from trt_attn.exporter.component.calls import Axis, Call, as_call, called, elements_in, varying_integers
from trt_attn.exporter.component.frame_calls import frame_calls
from trt_attn.exporter.component.graph_set import GraphSet, Seen, WriteGraph
from trt_attn.exporter.component.linears import linear_options
from trt_attn.exporter.component.streaming import load_weights, reading_blocks
from trt_attn.exporter.component.tensor_call import Keep, changed_arguments, refuse_objects
from trt_attn.exporter.module import write_bundle
from trt_attn.exporter.module.checks import check_axes
from trt_attn.exporter.no_weights import SkippingWork, idle_blocks
from trt_attn.exporter.options import LinearOptions, Rules, matches, parsed_rules, precision_rules
from trt_attn.exporter.passes.sparsify_attention import require_sparse
from trt_attn.families import Family
from trt_attn.families.blocks import find_blocks
from trt_attn.families.hollow import hollow_model, processor_class, tensors_outside
from trt_attn.families.weightless import install_output_hooks
from trt_attn.formats import digests
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.formats.call_forms import call_form
from trt_attn.formats.manifest import ComponentRecord
from trt_attn.formats.module_call import Arguments
from trt_attn.formats.nested import encoded
from trt_attn.formats.routes import opened
from trt_attn.ops import dtypes

log = logging.getLogger(__name__)


def write_component(
    module: nn.Module,
    calls: Mapping[str, Sequence[Arguments]],
    folder: Path,
    *,
    dynamic_shapes: Any = None,
    keep: Keep | None = None,
    precision: Rules = None,
    deterministic: bool = False,
    portable: bool = False,
    sparse_attention: bool = False,
    weights: Checkpoint | None = None,
    quantize: Rules = None,
    family: Family | None = None,
    calibration: Calibration | None = None,
    max_lora_rank: int | None = None,
    hooked_layer: str = "",
) -> dict[Path, dict[str, list[Seen]]]:
    """Fill the empty `folder` with a bundle that serves `calls`. Raises InputError if the module cannot be exported.

    `calls` has examples for each submodule that graphs replace, by its path. The path "" is the module's own forward,
    and only that takes `dynamic_shapes`, or `keep`, which maps a result to the part of it that is needed.

    With `weights`, the module's own may be on the meta device. Those of the graphs are then streamed, and can be
    quantised; the others are loaded into the module. A transformer's `family` has its sensitive layers, and
    `calibration` needs it too. With `max_lora_rank`, the graphs take LoRAs as inputs. If the caller will put
    a hook on `hooked_layer`, graphs replace only the blocks.

    Returns the sizes that each graph's dimensions had in the calls, by its folder.
    """

    def write_graph(part: nn.Module, path: str, example: Any, shapes: Any, destination: Path) -> None:
        rules, own = _rules_for(part, path, precision), linears.inside(path)
        stored = weights.inside(path) if weights else None
        choices = rules, deterministic, portable
        write_bundle(part, example, shapes, *choices, destination, weights=stored, linears=own, sparse=sparse_attention)

    precision_rules(precision, [path for path, _ in module.named_modules() if path])  # Refuse a typo before the work.
    install_output_hooks(module)
    linears = LinearOptions()
    if weights:
        linears = linear_options(module, weights, family, quantize, calibration, max_lora_rank, portable)
    writer = _Writer(module, weights, folder, write_graph, family.block_arguments if family else dict)
    if "" not in calls:
        parts = writer.write_submodules(calls)
    elif hooked_layer:
        reason = TraceError(f"Its pipeline puts a hook on {hooked_layer}.")
        parts = writer.write_runs([as_call(module, example) for example in calls[""]], reason)
    else:
        parts = writer.write_forward(calls[""], dynamic_shapes, keep)
    exported = [path for part in parts for path, _ in module.get_submodule(part).named_modules(prefix=part)]
    for pattern, value in parsed_rules(precision) + parsed_rules(quantize):
        if pattern and not matches(pattern, exported):
            raise InputError(f"{pattern}={value} matches no layer of the bundle's graphs. Correct it, or leave it out.")
    writer.finish(parts, takes_loras=bool(max_lora_rank))
    if sparse_attention:
        manifests = [graph.manifest for graph in Bundle.open(folder).graphs()]
        stages = [stage for manifest in manifests for stage in manifest.stages]
        require_sparse(writer.name, stages, dict(ChainMap(*(manifest.left_dense for manifest in manifests))))
    return writer.graphs.seen


def _rules_for(part: nn.Module, path: str, rules: Rules) -> list[str]:
    """The rules that concern a part of the model, with patterns that start inside that part."""
    inside = [name for name, _ in part.named_modules(prefix=path)]
    return [
        value if pattern is None or pattern == path else f"{pattern.removeprefix(f'{path}.')}={value}"
        for pattern, value in parsed_rules(rules)
        if pattern is None or matches(pattern, inside)
    ]


class _Writer:
    """Each `write_` method returns the paths of the submodules that graphs replace."""

    graphs: GraphSet

    def __init__(
        self,
        module: Any,
        weights: Checkpoint | None,
        folder: Path,
        write_graph: WriteGraph,
        block_arguments: Callable[[Call], Call],
    ) -> None:
        self.block_arguments = block_arguments
        self.module, self.weights, self.folder, self.write_graph = module, weights, folder, write_graph
        self.forms: list[dict[str, str]] = []  # of the calls, if graphs replace runs of blocks
        self.name, self.config = type(module).__name__, _config_of(module)

    def write_submodules(self, calls: Mapping[str, Sequence[Arguments]]) -> list[str]:
        self._hollow(calls)  # Refuse a model that load could not build, before the work.
        graphs = self._start()
        for path, examples in calls.items():
            part = self.module.get_submodule(path)
            graphs.add(part, [as_call(part, example) for example in examples], submodule=path)
        return list(calls)

    def write_forward(self, examples: Sequence[Arguments], dynamic_shapes: Any, keep: Keep | None) -> list[str]:
        """Write one graph for each kind of call, or else fall back to runs of blocks."""
        module = self.module
        calls = [as_call(module, example) for example in examples]
        named = _marked(calls[0], dynamic_shapes)
        calls += frame_calls(module, calls, named)
        sizes = varying_integers(calls)
        can_split = self.config is not None and not module.training and bool(find_blocks(module))
        try:
            if can_split and (varying := _lists_that_vary(calls)):
                raise TraceError(f"The length of {varying[0]} differs between the examples, but a graph fixes it.")
            for call in calls if can_split else ():  # Another kind of call might be traced first, and in vain.
                refuse_objects(opened(call))
            graphs = self._start(needs_any_size=can_split and len(calls) > 1)
            if len(calls) == 1 and not (keep or self.weights) and _is_simple(module, examples[0]):
                graphs.add_example(module, examples[0][0] or examples[0][1], dynamic_shapes)
            else:
                _check_marked(module, examples, dynamic_shapes)
                graphs.add(module, calls, sizes, named, keep)
        except TraceError as error:
            if can_split and (len(calls) > 1 or not named):  # Only examples can show which sizes of a run vary.
                return self.write_runs(calls, error)
            if can_split:
                raise TraceError(
                    f"{error} To keep the code around the blocks in PyTorch, give another size in more_examples."
                ) from error
            if not sizes:
                raise
            graphs = self._start()  # The integers are flags after all.
            graphs.add(module, calls, (), named, keep)
        return [""]

    def write_runs(self, calls: Sequence[Call], reason: TraceError) -> list[str]:
        log.warning("%s cannot be one graph, so the code around its blocks stays in PyTorch. %s", self.name, reason)
        all_blocks = find_blocks(self.module)
        self._outside(all_blocks)
        # Each call with streamed weights reads the whole checkpoint, so only the smallest is really computed.
        checked = [min(calls, key=elements_in)] if self.weights else calls
        try:
            with self._reading(all_blocks):
                expected, returns = runs.run_eagerly(self.module, checked, all_blocks)
            if self.weights:
                with idle_blocks(self.module, all_blocks), SkippingWork():
                    _, returns = runs.run_eagerly(self.module, calls, all_blocks)
        except TrtAttnError:
            raise
        except Exception as error:  # The model's code may raise anything.
            raise InputError(f"{self.name} fails on an example ({error}). Give inputs on which it runs.") from error
        while returns:
            graphs = self._start()
            with self._reading(returns):
                hollow = self._hollow(returns)
                learned = runs.learn_runs(self.module, hollow, checked, expected, returns, self.block_arguments)
            if self.weights:
                hollow = self._hollow(returns)
                with SkippingWork():
                    learned = runs.learn_runs(self.module, hollow, calls, None, returns, self.block_arguments)
            try:
                for blocks, run in learned.items():
                    if f"{blocks[0]}.cu_seqlens" in run.calls[0]:  # as in a vision tower, which packs its images
                        raise TraceError("Its sizes depend on the values of cu_seqlens.")
                for blocks, run in learned.items():
                    layouts = {path: _encoded_names(returns[path]) for path in blocks}
                    keep = partial(_only, run.used)
                    part = runs.Blocks(self.module, blocks)
                    sizes = varying_integers(run.calls)
                    graphs.add(part, run.calls, sizes, keep=keep, blocks=layouts, origins=run.origins)
            except TraceError as error:
                lists = {path.rpartition(".")[0] for path in blocks}
                failed = [path for path in returns if path.rpartition(".")[0] in lists]
                returns = {path: names for path, names in returns.items() if path not in failed}
                if self._weights_in(failed) >= self._weights_in(returns):  # Then the bundle would gain little.
                    raise InputError(
                        f"{reason} Nor can its {' and '.join(sorted(lists))} be exported alone. {error}"
                    ) from error
                log.warning("%s stays in PyTorch too. %s", " and ".join(sorted(lists)), error)
            else:
                spans = (blocks[0] if len(blocks) == 1 else f"{blocks[0]} to {blocks[-1]}" for blocks in learned)
                log.warning("Graphs replace %s. A backend that needs a single graph cannot run that.", ", ".join(spans))
                forms = (call_form(self.module, call) for call in calls)
                self.forms = list({str(form): form for form in forms}.values())
                return list(returns)
        raise reason

    def _weights_in(self, paths: Collection[str]) -> int:
        return sum(x.numel() for path in paths for x in self.module.get_submodule(path).parameters())

    def _start(self, needs_any_size: bool = False) -> GraphSet:
        """Remove what an earlier attempt wrote."""
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        self.graphs = GraphSet(self.folder, self.write_graph, needs_any_size)
        return self.graphs

    def _outside(self, parts: Collection[str]) -> dict[str, Tensor]:
        """The tensors that stay in PyTorch. Any that are in the checkpoint are loaded into the module first."""
        if self.weights:
            load_weights(self.module, self.weights, tensors_outside(self.module, parts))
        return {name: x.detach() for name, x in tensors_outside(self.module, parts).items()}

    def _reading(self, blocks: Collection[str]) -> AbstractContextManager[None]:
        return reading_blocks(self.module, self.weights, blocks) if self.weights else nullcontext()

    def _hollow(self, parts: Collection[str]) -> nn.Module:
        if self.config is None:
            raise InputError(f"{self.name} is no class of diffusers or transformers, so it can only be exported whole.")
        return hollow_model(self.name, self.config, self.module.dtype, parts, self._outside(parts))

    def finish(self, parts: Collection[str], takes_loras: bool) -> None:
        if self.config is None:
            return self.graphs.finish()
        digest = None
        if outside := self._outside(parts):
            file = self.folder / PYTORCH_WEIGHTS
            layout = torch.contiguous_format
            save_file({name: x.to("cpu", copy=True, memory_format=layout) for name, x in outside.items()}, file)
            file.chmod(self.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
            digest = digests.of_file(file)
        dtype: Any = dtypes.name_of(self.module.dtype)
        record = ComponentRecord(class_name=self.name, config=self.config, dtype=dtype, weights=digest)
        record = record.model_copy(update={"call_forms": self.forms}) if self.forms else record
        classes = {
            path: processor_class(getattr(layer, "processor", None)) for path, layer in self.module.named_modules()
        }
        if processors := {path: name for path, name in classes.items() if name}:
            record = record.model_copy(update={"processors": processors})
        if takes_loras:
            layers = {path: layer for path, layer in self.module.named_modules() if isinstance(layer, nn.Linear)}
            shapes = {path: (layer.out_features, layer.in_features) for path, layer in layers.items()}
            record = record.model_copy(update={"lora_layers": shapes})
        self.graphs.finish(component=record)


def _config_of(module: Any) -> dict[str, Any] | None:
    """The config that builds the module again, or None unless it is a model of diffusers or transformers."""
    kind = type(module)
    library = kind.__module__.partition(".")[0]
    if library not in ("diffusers", "transformers") or not hasattr(module, "save_pretrained"):
        return None
    if getattr(sys.modules[library], kind.__name__, None) is not kind:
        return None
    text = module.to_json_string() if library == "diffusers" else module.config.to_json_string(use_diff=False)
    return {key: value for key, value in json.loads(text).items() if key != "_name_or_path"}


def _marked(call: Call, dynamic_shapes: Any) -> dict[Axis, Any]:
    return {(path, axis): name for path, _, axis, name in marked_axes(call, _shapes_by_name(call, dynamic_shapes))}


def _shapes_by_name(call: Call, dynamic_shapes: Any) -> Mapping[str, Any]:
    if isinstance(dynamic_shapes, Mapping):
        return dynamic_shapes
    return dict(zip(call, dynamic_shapes or (), strict=False))


def _check_marked(module: nn.Module, examples: Sequence[Arguments], dynamic_shapes: Any) -> None:
    """Raises InputError for an entry of `dynamic_shapes` that would have no effect."""
    call = by_name(module, examples[0])
    shapes = _shapes_by_name(call, dynamic_shapes)
    if unknown := [name for name in shapes if name not in call]:
        raise InputError(f"dynamic_shapes has {unknown[0]}, but the example has only: {', '.join(call)}.")
    if len(examples) == 1:
        check_axes(call, shapes)


def _lists_that_vary(calls: Sequence[Call]) -> list[str]:
    """The names of the lists, such as of a tensor or a shape for each prompt, whose length differs between calls."""
    lengths = {
        (name, len(value))
        for call in calls
        for name, value in call.items()
        if isinstance(value, list) and value and all(isinstance(item, Tensor | list | tuple) for item in value)
    }
    names = [name for name, _ in lengths]
    return sorted({name for name in names if names.count(name) > 1})


def _is_simple(module: nn.Module, example: Arguments) -> bool:
    """Whether the exporter takes the call as it is: by position or by declared keywords, and with nothing to update."""
    positional, keywords = example
    declared = inspect.signature(module.forward).parameters
    is_direct = not (positional and keywords) and keywords.keys() <= declared.keys()
    return is_direct and not _changes_arguments(module, as_call(module, example))


def _changes_arguments(module: nn.Module, call: Call) -> bool:
    """Whether a call puts anything into a list, a dict or an object that it is given."""
    if not any(isinstance(value, list | dict) for value in opened(call).values()):
        return False
    try:
        arguments = runs.copied(call)
        before, buffers = opened(arguments), {name: x.clone() for name, x in module.named_buffers()}
        with torch.no_grad():
            called(module, arguments, lambda *args, **kwargs: torch.func.functional_call(module, buffers, args, kwargs))
    except Exception:  # The exporter makes the same call, and explains the error.
        return False
    return bool(changed_arguments(before, opened(arguments)))


def _only(names: Collection[str], results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in results.items() if name in names}


def _encoded_names(names: Any) -> Any:
    return encoded("", names, lambda path, _: path)
