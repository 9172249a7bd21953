"""Measures the range of each linear layer's input on captured calls, with one block's weights in memory at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trt_attn import progress
from trt_attn.errors import InputError, first_line
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.device import moved, pytorch_device, release_memory, running_pytorch
from trt_attn.exporter.pytorch_model import SteppedRun, StreamedModel, cast_floats
from trt_attn.families import Family
from trt_attn.families.block_runs import is_object
from trt_attn.formats.captures import read_calls, read_capture
from trt_attn.formats.nested import tensors_in
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops import dtypes
from trt_attn.skipping.forecast import LATENTS, TIMESTEP

_WAITING_BYTES = 192 << 20  # of the calls that share one reading of the weights
_WAITING_CALLS = 32
_FEW_TIMESTEPS = 4

Call = dict[str, Any]


class Calibration:
    def __init__(self, files: Sequence[Path]) -> None:
        """Raises InputError if a file is not a capture."""
        self.counts = {file: sum(1 for _ in read_calls(file)) for file in files}

    def __len__(self) -> int:
        return sum(self.counts.values())

    def measure(
        self,
        checkpoint: Checkpoint,
        family: Family,
        dtype: str | None,
        inputs: Mapping[str, TensorSpec] | None,
        paths: Collection[str],
    ) -> dict[str, Tensor]:
        """For each of those layers, the largest magnitude in each channel of its input.

        Calls are cast to `dtype`, and to the `inputs` of a graph that has fixed ones. Without those, nothing shows
        which arguments must stay in fp32, so the calls run as they are, in the dtype that they were captured in.
        """
        dtype = dtype or self._captured_dtype()

        def calls(file: Path) -> Iterator[Call]:
            return (
                _fitted(file, call, dtype, inputs) if inputs else _with_cache_placed(call) for call in read_calls(file)
            )

        timesteps = {
            time
            for file in self.counts
            for call in calls(file)
            for time in _argument(file, call, TIMESTEP).unique().tolist()
        }
        # A file of several calls has every step of its runs, however few those are.
        if len(timesteps) < _FEW_TIMESTEPS and max(self.counts.values()) == 1:
            raise InputError(
                f"The calibration has single calls at {len(timesteps)} of the schedule's steps, so larger activations "
                'at the others would be clipped. Capture a few prompts with trt_attn.capture(pipe, FILE, step="all").'
            )
        amax: dict[str, Tensor] = {}

        def watch(path: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            low, high = arguments[0].flatten(0, -2).aminmax(dim=0)
            seen = torch.maximum(-low, high).float().cpu()
            amax[path] = torch.maximum(amax.get(path, seen), seen)

        with running_pytorch(), torch.inference_mode():
            model = StreamedModel(checkpoint, family, dtypes.TORCH[dtype])
            for path in paths:
                model.model.get_submodule(path).register_forward_pre_hook(partial(watch, path))
            with progress.task(f"Calibrating on {len(self)} calls", len(self) * len(model.blocks)) as advance:
                for file in self.counts:
                    waiting = calls(file)
                    while _run_some(model, file, waiting, advance):
                        _check_finite(amax, file, dtype)
        del model
        release_memory()
        return amax

    def _captured_dtype(self) -> str:
        found = {dtypes.name_of(_argument(file, read_capture(file), LATENTS).dtype): file for file in self.counts}
        if len(found) > 1:
            mix = " and ".join(f"{file} is {dtype}" for dtype, file in found.items())
            raise InputError(f"The captures differ in dtype: {mix}. Capture all from one pipeline.")
        return next(iter(found))


def _argument(file: Path, call: Call, names: Sequence[str]) -> Tensor:
    """The first tensor of the argument that has one of diffusers' `names`."""
    if not (found := tensors_in({name: call.get(name) for name in names})):
        raise _misfit(file, f"{names[0]} is missing")
    return next(iter(found.values()))


def _with_cache_placed(value: Any) -> Any:
    """Move what the objects in `value` hold to PyTorch's device. A run moves only tensors that are in no object."""
    for leaf in filter(is_object, tree_leaves(value)):
        vars(leaf).update(moved(_with_cache_placed(vars(leaf)), pytorch_device()))
    return value


def _fitted(file: Path, call: Call, dtype: str, inputs: Mapping[str, TensorSpec]) -> Call:
    """In the graph's dtypes. Only sizes that belong to the model are checked."""
    own = {name: spec.dtype for name, spec in inputs.items() if spec.dtype != "bool"}
    call = {name: cast_floats(x, dtypes.TORCH[own.get(name, dtype)]) for name, x in call.items()}
    for name in ("hidden_states", "encoder_hidden_states", "timestep"):
        shape, expected = getattr(call.get(name), "shape", None), inputs[name].shape
        if (
            name == "timestep" and shape is not None and len(shape) == 2
        ):  # A video's pipeline may give one for each token.
            continue
        expected = expected[:1] if name == "timestep" else expected
        sizes = zip(shape or (), expected, strict=False)
        if shape is None or len(shape) != len(expected) or any(isinstance(b, int) and a != b for a, b in sizes):
            found = "missing" if shape is None else list(shape)
            raise _misfit(file, f"{name} is {found}, expected [{', '.join(map(str, expected))}]")
    return call


def _run_some(model: StreamedModel, file: Path, calls: Iterator[Call], advance: progress.Advance) -> bool:
    """Run as many of the next calls as may wait in memory together. False if there were none."""
    with ExitStack() as stack:
        runs: list[SteppedRun] = []
        for call in calls:
            try:
                runs.append(run := stack.enter_context(SteppedRun(model, call)))
            except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
                raise _misfit(file, first_line(error)) from error
            # The model's own forward keeps its embeddings, beside the streams of the latest block.
            size = 3 * sum(x.nbytes for x in run.at.values() if isinstance(x, Tensor))
            if (len(runs) + 1) * size > _WAITING_BYTES or len(runs) == _WAITING_CALLS:
                break
        while waiting := {run.path for run in runs} - {None}:
            path = next(path for path in model.blocks if path in waiting)
            with model.loaded(path) as block:
                for run in runs:
                    if run.path == path:
                        run.resume(model.call(block, run.at))
                    advance(1)
            release_memory(cycles=False)
    return bool(runs)


def _check_finite(amax: Mapping[str, Tensor], file: Path, dtype: str) -> None:
    if overflowed := [path for path, ranges in amax.items() if not ranges.isfinite().all()]:
        advice = "Export with --dtype bf16, which has more range" if dtype == "fp16" else "Capture it again"
        raise InputError(f"On {file}, the input of {overflowed[0]} holds NaN or Inf in {dtype}. {advice}.")


def _misfit(file: Path, cause: str) -> InputError:
    return InputError(f"{file} does not fit this model: {cause}. Capture a pipeline of the model that you export.")
