"""Runs the unmodified diffusers model with one block's weights in memory at a time.

It computes on the GPU if there is one. What `call` and `run` take and give is on the CPU, as the backends' outputs are.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from threading import Thread, local
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.device import moved, pytorch_device
from trt_attn.families import Family
from trt_attn.families.blocks import find_blocks

_WIDENED = 1 << 22  # elements of a weight, at a time

# Called in place of a block, with its path and its arguments. Returns the block's result.
Visitor = Callable[[str, dict[str, Any]], Any]
ModelSource = Family | Callable[[torch.dtype], nn.Module]  # which builds a model without weights


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def arithmetic(dtype: torch.dtype, device: torch.device) -> Any:
    """The context in which PyTorch computes as that dtype should."""
    if dtype == torch.float64:
        return _Float64()
    return _ProductsInFp32() if dtype.itemsize == 2 and device.type == "cpu" else nullcontext()


def checked_model(checkpoint: Checkpoint, family: Family, dtype: torch.dtype) -> Any:
    """The diffusers model without its weights, once the checkpoint is known to fit it."""
    try:
        model = family.model(dtype)
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError, AssertionError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        origin = f"the shapes in {checkpoint.path}" if checkpoint.path.is_file() else checkpoint.path / "config.json"
        if checkpoint.given_config:
            raise InputError(f"diffusers rejects {origin} with --config ({cause}). Check its values.") from error
        raise InputError(f"diffusers rejects {origin} ({cause}). Download it again.") from error
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    checkpoint.check_against(shapes, model._keys_to_ignore_on_load_unexpected or ())
    if not find_blocks(model):
        raise InputError(
            f"{checkpoint.path} has no transformer blocks, so there is nothing to fuse. Pass a real model."
        )
    return model


def loaded_model(checkpoint: Checkpoint, family: Family, dtype: torch.dtype, device: torch.device) -> Any:
    """The diffusers model with all its weights, and its LoRAs merged as the export merges them."""
    model = checked_model(checkpoint, family, dtype)
    weights = {name: checkpoint.tensor(name, x.dtype).to(device) for name, x in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return torch.nn.Module.to(model, device)  # for the tables that it computes for itself


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, source: ModelSource, dtype: torch.dtype) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, pytorch_device()
        self.model = checked_model(checkpoint, source, dtype) if isinstance(source, Family) else source(dtype)
        self.blocks = find_blocks(self.model)
        self._thread = local()  # Several runs may wait at once, each in its own thread with its own visitor.
        self.dtypes = {name: x.dtype for name, x in self.model.state_dict().items() if x.is_floating_point()}
        in_blocks = tuple(f"{path}." for path in self.blocks)
        outside = [name for name in self.dtypes if not name.startswith(in_blocks)]
        self.model.load_state_dict({name: self._weight(name) for name in outside}, False, assign=True)
        for path, module in self.model.named_modules():
            if path and not f"{path}.".startswith(in_blocks):
                module.register_forward_hook(partial(self._keep_result, path))
        for name, table in list(self.model.named_buffers()):  # those that the model computes for itself
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, table.to(self.device))

    def _keep_result(self, path: str, _: nn.Module, __: Any, result: Any) -> None:
        if (results := getattr(self._thread, "results", None)) is not None:
            results.setdefault(path, []).append(moved(result, "cpu"))

    def _weight(self, name: str) -> Tensor:
        return self.checkpoint.tensor(name, self.dtypes[name]).to(self.device)

    @contextmanager
    def loaded(self, path: str) -> Iterator[nn.Module]:
        block = self.blocks[path]
        names = [name for name in block.state_dict() if f"{path}.{name}" in self.dtypes]
        try:
            block.load_state_dict({name: self._weight(f"{path}.{name}") for name in names}, False, assign=True)
            yield block
        finally:
            state = block.state_dict()
            block.load_state_dict({name: state[name].to("meta") for name in names}, False, assign=True)

    def self_loading(self) -> nn.Module:
        """The model, for a pipeline to call. Each block reads its weights whenever it runs."""

        def forward(path: str, *positional: Any, **keywords: Any) -> Any:
            with self.loaded(path) as block:
                return type(block).forward(block, *positional, **keywords)

        for path, block in self.blocks.items():
            block.forward = partial(forward, path)
        return self.model

    def call(self, block: nn.Module, arguments: Mapping[str, Any]) -> Any:
        """Run the model's own `forward` of that block, which `run` has replaced with the visitor."""
        with self.arithmetic():
            return moved(type(block).forward(block, **moved(arguments, self.device)), "cpu")

    def arithmetic(self) -> Any:
        return arithmetic(self.dtype, self.device)

    def run(self, arguments: Mapping[str, Any], visit: Visitor, results: dict[str, list[Any]] | None = None) -> Any:
        """The model's result. `results` gathers what each module outside the blocks gives, by its path."""

        def forward(path: str, *positional: Any, **keywords: Any) -> Any:
            names = list(inspect.signature(type(self.blocks[path]).forward).parameters)[1:]
            given = moved(dict(zip(names, positional, strict=False)) | keywords, "cpu")
            return moved(self._thread.visit(path, given), self.device)

        self._thread.visit, self._thread.results = visit, results
        for path, block in self.blocks.items():
            block.forward = partial(forward, path)
        try:
            with self.arithmetic(), torch.inference_mode():
                return moved(self.model(**moved(arguments, self.device)), "cpu")
        finally:
            self._thread.results = None


class _Abandoned(Exception):
    pass


class SteppedRun:
    """A run that waits at each block for its outputs, so that runs in two dtypes can advance in lockstep.

    diffusers' `forward` cannot yield, so it waits in a thread. Only one side works at a time.
    """

    def __init__(self, model: StreamedModel, arguments: Mapping[str, Any]) -> None:
        self._reached: SimpleQueue[Any] = SimpleQueue()
        self._outputs: SimpleQueue[Any] = SimpleQueue()
        self._thread = Thread(target=self._run, args=(model, arguments), daemon=True)
        self.path: str | None = None  # of the next block. A call may have no use for some.
        self.at: Any = (
            None  # the next block's arguments; after the last, the result, and those of the modules since that block
        )

    def __enter__(self) -> "SteppedRun":
        self._thread.start()
        self._wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._outputs.put(None)
        self._thread.join()

    def resume(self, outputs: Any) -> None:
        self._outputs.put(outputs)
        self._wait()

    def _wait(self) -> None:
        self.path, self.at = self._reached.get()
        if isinstance(self.at, BaseException):
            raise self.at

    def _run(self, model: StreamedModel, arguments: Mapping[str, Any]) -> None:
        results: dict[str, list[Any]] = {}

        def pause(path: str, arguments: dict[str, Any]) -> Any:
            results.clear()
            self._reached.put((path, arguments))
            if (outputs := self._outputs.get()) is None:
                raise _Abandoned
            return outputs

        try:
            self._reached.put((None, (model.run(arguments, pause, results), results)))
        except BaseException as error:
            self._reached.put((None, error))


class _ProductsInFp32(TorchFunctionMode):
    """A 16-bit matrix product sums in fp32 and rounds once. Most CPUs do that far faster with fp32 operands."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and args[0].itemsize == 2 and args[1].numel() > _WIDENED and not kwargs:
            return _linear_in_parts(*args)
        if func in (nn.functional.linear, Tensor.matmul, Tensor.__matmul__) and args[0].itemsize == 2:
            return func(*cast_floats(args, torch.float32), **cast_floats(kwargs or {}, torch.float32)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _linear_in_parts(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A few rows at a time, so that neither the weight nor the result is ever whole in fp32."""
    wide, result, step = x.float(), x.new_empty(*x.shape[:-1], len(weight)), max(1, _WIDENED // weight.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        result[..., rows] = nn.functional.linear(
            wide, weight[rows].float(), None if bias is None else bias[rows].float()
        )
    return result


class _Float64(TorchFunctionMode):
    """diffusers asks for fp32 by name in places, such as the timestep's sines, where rounding matters most."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.dtype, lambda x: torch.float64 if x == torch.float32 else x, (args, kwargs))
        func = {Tensor.float: Tensor.double, nn.functional.scaled_dot_product_attention: attention_by_head}.get(
            func, func
        )
        return func(*args, **(kwargs or {}))


def attention_by_head(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **rest: Any
) -> Tensor:
    """PyTorch's SDPA. A GPU has no fused kernel for fp64, and all heads' scores take 55 GB for FLUX.1 at 2048x2048."""
    rest.pop("enable_gqa", None)
    key, value = (
        x.repeat_interleave(query.shape[1] // x.shape[1], 1) if x.shape[1] < query.shape[1] else x for x in (key, value)
    )
    heads = [x.split(1, 1) for x in (query, key, value)]
    if attn_mask is not None:
        heads.append(attn_mask.expand(*query.shape[:3], key.shape[2]).split(1, 1))
    return torch.cat(
        [nn.functional.scaled_dot_product_attention(*each, **rest) for each in zip(*heads, strict=True)], 1
    )
