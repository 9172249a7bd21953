"""Exports a transformer's checkpoint for the calls that its pipeline makes, or that the user has captured."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trt_attn.errors import InputError, first_line
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.component import write_component
from trt_attn.exporter.component.calls import Call, as_call, called, elements_in
from trt_attn.exporter.component.runs import copied
from trt_attn.exporter.no_weights import SkippingWork, idle_blocks, with_values, zero_weights
from trt_attn.exporter.options import Rules, checked_options
from trt_attn.exporter.origin import Origin
from trt_attn.exporter.pipeline.calls import in_dtype
from trt_attn.exporter.pipeline.ranges import write_ranges
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.exporter.transformer import checkpoint_dtype, source_fields
from trt_attn.families import family_for
from trt_attn.families.blocks import find_blocks
from trt_attn.formats import bundle, captures
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.call_forms import call_form
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.module_call import Arguments
from trt_attn.ops import dtypes

log = logging.getLogger(__name__)


def write_learned(
    checkpoint: Checkpoint,
    folder: Path,
    final: Path,
    origin: Origin,
    dtype: str | None,
    precision: Rules,
    **options: Any,
) -> None:
    """Fill `folder`, which will move to `final`. `options` are `write_component`'s. Raises InputError on failure."""
    family = family_for(checkpoint.config)
    model = checked_model(checkpoint, family, torch.bfloat16)
    family.check_exportable()
    chosen = dtype or checkpoint_dtype(checkpoint, model)
    name = checked_options(chosen, precision, options["deterministic"], options["portable"], find_blocks(model)).dtype
    model = family.model(dtypes.TORCH[name])
    learned = origin.learn() if origin.pipeline else None
    recorded = learned.calls(TRANSFORMER) if learned else []
    calls = [_as_tuple_call(model, with_values(in_dtype(call, dtypes.TORCH[name]))) for _, call in recorded]
    calls += [_checked_example(model, label, example, name) for label, example in origin.examples]
    unread, fields = _unread_numbers(model, calls), _output_fields(model, min(calls, key=elements_in))

    def as_traced(call: Call) -> Arguments:
        return (), call | {key: number for key, number in unread.items() if key in call}

    traced = {"": list(map(as_traced, calls))}
    seen = write_component(model, traced, folder, weights=checkpoint, family=family, precision=precision, **options)
    if learned:
        write_ranges(seen, {"": [run for run, _ in recorded]}, learned)
    elif not any(seen.values()):
        log.warning("The bundle takes only the sizes of its examples. Capture a second size, prompt and batch too.")

    manifest = Bundle.open(folder).manifest
    record = manifest.source.component
    assert record is not None
    if not (manifest.source.route and manifest.source.route.blocks):  # Otherwise the model's own code reads them.
        record = record.model_copy(update={"unread": unread, "output_fields": fields})
    by_kind = {str(call_form(model, call)): call for call in sorted(calls, key=elements_in, reverse=True)}
    changes = source_fields(checkpoint, folder, final) | {"component": record, "pipeline": origin.record(final)}
    changes["calls"] = captures.store_calls(sorted(by_kind.values(), key=elements_in), folder)
    source = manifest.source.model_copy(update=changes)
    manifest = manifest.model_copy(update={"source": source, "patch": learned.patch if learned else 1})
    (folder / bundle.MANIFEST).write_text(manifest.to_json())


def _as_tuple_call(model: nn.Module, arguments: Arguments) -> Call:
    """Graphs are traced for a tuple, which pipelines ask for. `load` makes the other form of result from that."""
    call = as_call(model, arguments)
    takes_flag = "return_dict" in captures.parameters_of(model)
    return call | {"return_dict": False} if takes_flag else call


def _checked_example(model: Any, label: str, arguments: Arguments, dtype: str) -> Call:
    try:
        call = _as_tuple_call(model, arguments)
        floats = {x.dtype for x in tree_leaves(call) if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2}
        if floats and dtypes.TORCH[dtype] not in floats:
            found = dtypes.name_of(floats.pop())
            raise InputError(f"its tensors are {found}, and the bundle is {dtype}; --dtype {found} would take them")
        _result(model, call)
    except Exception as error:  # The model's code may raise anything.
        cause = first_line(error).rstrip(".")
        raise InputError(
            f"{label} does not fit this model: {cause}. Give calls of the model that you export."
        ) from error
    return call


def _result(model: nn.Module, call: Call, changes: Mapping[str, Any] = {}) -> Any:
    with torch.no_grad(), zero_weights(model), idle_blocks(model, find_blocks(model)), SkippingWork():
        return called(model, copied(call) | dict(changes), model)


class _Read(BaseException):
    """A model's own `except Exception` must not hide it."""


def _unreadable(name: str) -> Any:
    """A stand-in for a number, which raises `_Read` at any use other than passing it on."""

    def read(*_: Any, **__: Any) -> NoReturn:
        raise _Read(name)

    operators = [
        f"{side}{op}" for op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow") for side in ("", "r")
    ]
    methods = [*operators, "eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "float", "index", "neg", "hash", "str"]
    return type("Unreadable", (), {f"__{method}__": read for method in (*methods, "getattribute")})()


def _unread_numbers(model: nn.Module, calls: Sequence[Call]) -> dict[str, int | float]:
    """The numbers that no call reads, each with one value. LTX-2 is given its frame rate, but uses only positions.

    A graph would otherwise fix them, and refuse any other value.
    """
    parameters = captures.parameters_of(model)
    defaults = {name: item.default for name, item in parameters.items() if type(item.default) in (int, float)}
    unread = {name: x for call in calls for name, x in call.items() if type(x) in (int, float)} | defaults
    for call in calls:
        while names := [name for name in unread if type(call.get(name, defaults.get(name))) in (int, float)]:
            try:
                _result(model, call, {name: _unreadable(name) for name in names})
                break
            except _Read as read:
                del unread[read.args[0]]
            except Exception:  # PyTorch rejects the stand-in without saying which it was.
                return {}
    return unread


def _output_fields(model: nn.Module, call: Call) -> list[str]:
    """The names that `return_dict=True` gives the items of the model's tuple, or none if it is not that simple."""
    with suppress(Exception):  # The model's code may raise anything.
        items, named = _result(model, call), _result(model, call, {"return_dict": True})
        shapes = [[x.shape for x in tree_leaves(result)] for result in (items, named.to_tuple())]
        if isinstance(items, tuple) and len(items) == len(named) and shapes[0] == shapes[1]:
            return list(named)
    return []
