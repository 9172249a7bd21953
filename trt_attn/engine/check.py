"""Runs a new engine before it is stored. TensorRT's fusions can give NaN, some only after a change of shape."""

import bisect
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import onnx_ir as ir
import torch

from trt_attn import progress
from trt_attn.backends.base import Backend
from trt_attn.backends.example_inputs import feed_at
from trt_attn.backends.profile import Bounds, Profile, profile_for
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.split import part_of, read_by
from trt_attn.engine import reference
from trt_attn.errors import InputError, RequirementError, first_line
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.bundle import GRAPH, Bundle
from trt_attn.formats.schema import dynamic_dimensions
from trt_attn.ops.nodes import is_held

log = logging.getLogger(__name__)

_POINTS = "smallest", "tuned", "largest"  # as in `Bounds`
_SPARSITY = 0.5  # for an engine with sparse attention, which is checked dense only at its smallest shapes


@dataclass
class _Call:
    label: str  # like "its tuned shapes (batch 1, image_tokens 4096, text_tokens 512)"
    feed: Feed
    operations: float
    backend: Backend | None = None  # the backend that computed the reference, if there is one
    expected: reference.Values = field(default_factory=dict)


class Failure(NamedTuple):
    position: int  # in the order of calls
    description: str  # a clause about the engine


class EngineCheck:
    """Checks an engine. The constructor computes the reference, so a graph that gives NaN fails before the build."""

    def __init__(self, bundle: Bundle, bounds: Mapping[str, Bounds], device: torch.device) -> None:
        self._bundle, self._model = bundle, bundle.shared_model
        self._outputs = [str(value.name) for value in self._model.graph.outputs]
        self._calls = self._distinct_calls(bounds)
        self._order = [*self._calls, self._calls[0]]
        self._backends = {backend.name: backend for backend in reference.backends_for(bundle, device)}
        for backend in self._backends.values():
            self._add_references(backend)
        torch.cuda.empty_cache()  # TensorRT's builder cannot use what PyTorch keeps.
        for call in self._calls:
            if not all(expected.value.isfinite().all() for expected in call.expected.values()):
                self._ask_the_cpu(call)
        finite = [expected.value.isfinite() for call in self._calls for expected in call.expected.values()]
        self._expects_finite = all(mask.all() for mask in finite)
        # A module's infinities may be intended, and it may give NaN only where its example was cut down to padding.
        if not self._expects_finite and (bundle.manifest.source.family or not any(mask.any() for mask in finite)):
            advice = "Export with --dtype bf16" if bundle.manifest.options.dtype == "fp16" else "Check the checkpoint"
            raise RequirementError(
                f"{bundle.path / GRAPH} gives NaN or Inf on ONNX Runtime, so an engine would too. {advice}; "
                "`trt-attn compare --backend ort-cpu` names the layer."
            )

    def run(self, runner: Runner) -> Failure | None:
        """Run the smallest, tuned and largest shapes, then the smallest again. Returns the failure, or logs a pass."""
        with progress.task("Running the engine"):
            outputs = [_infer(runner, call, self._model.graph) for call in self._order]
        for position, (call, actual) in enumerate(zip(self._order, outputs, strict=True)):
            if self._fault(actual, call.expected):
                self._ask_the_cpu(call)
            if fault := self._fault(actual, call.expected):
                again = ", after running the others" * (position == len(self._calls) > 1)
                return Failure(position, f"at {call.label}{again}, {fault}")
        first, last = outputs[0], outputs[-1]
        if self._bundle.manifest.options.deterministic and not all(map(_same_bits, first.values(), last.values())):
            return Failure(len(self._calls), f"at {self._calls[0].label}, a second run gives other bits")
        for call, actual in zip(self._calls, outputs, strict=False):
            self._report(call, actual)
        return None

    def first_wrong_stage(self, failure: Failure, open_engine: Callable[[ir.Model], Runner]) -> str | None:
        """Find the first wrong stage: build engines for ever longer prefixes, and replay the calls up to the failure.

        Prefixes start at the model's inputs, so a faulty fusion across blocks shows too. None if no prefix fails.
        """
        stages, calls = self._bundle.manifest.stages, self._order[: failure.position + 1]
        if not reference.has_blocks(self._bundle):
            return None
        expected: reference.Values = {}
        if backend := calls[-1].backend:
            wanted = [value for stage in stages for value in stage.outputs.values()]
            (expected,) = reference.compute(backend, self._model, [calls[-1].feed], wanted)

        @cache
        def is_wrong(count: int) -> bool:
            piece = part_of(self._model, stages[:count], [*read_by(stages[count:]), *self._outputs])
            with progress.task(f"Building and running the model up to {stages[count - 1].path}"):
                runner = open_engine(piece)
                outputs = [_infer(runner, call, piece.graph) for call in calls]
            return self._fault(outputs[-1], expected) is not None

        # The blocks of a kind share their kernels, so a fault is most often in an early one, where engines are small.
        right, count = 0, 1
        while not is_wrong(count):
            if count == len(stages):
                return None
            right, count = count, min(2 * count, len(stages))
        return stages[bisect.bisect_left(range(count), True, lo=right + 1, key=is_wrong) - 1].path

    def _distinct_calls(self, bounds: Mapping[str, Bounds]) -> list[_Call]:
        graph, inputs = self._model.graph, self._bundle.manifest.inputs
        dynamic = dynamic_dimensions(inputs)
        calls: dict[str, _Call] = {}
        for index, point in enumerate(_POINTS):
            dimensions = with_derived({name: ends[index] for name, ends in bounds.items()})
            sizes = ", ".join(f"{name} {dimensions[name]}" for name in dynamic)
            if sparsity := _SPARSITY if index and self._bundle.manifest.takes_sparsity else 0:
                sizes += f"{', ' * bool(sizes)}sparsity {sparsity}"
            if sizes not in calls:
                feed = feed_at(self._bundle, graph, dimensions, sparsity)
                _check_within(feed, profile_for(inputs, bounds))
                label = f"its {point} shapes ({sizes})" if sizes else "its fixed shapes"
                calls[sizes] = _Call(label, feed, reference.operations(self._bundle, graph, dimensions, feed))
        return list(calls.values())

    def _add_references(self, backend: Backend) -> None:
        """Compute references for the calls that have none yet, and that are not too slow on `backend`.

        The calls run together, so that each stage is loaded once. After a failure, most likely for lack of memory, the
        largest call is left out.
        """
        most, failure = reference.MOST_OPERATIONS[backend.name], None
        calls = [call for call in self._calls if call.backend is None and call.operations <= most]
        while calls:
            try:
                results = reference.compute(backend, self._model, [call.feed for call in calls], self._outputs)
            except RequirementError as error:
                failure = f"{backend.name} cannot compute the engine's reference at {calls.pop().label}: {error}"
                continue
            for call, expected in zip(calls, results, strict=True):
                call.backend, call.expected = backend, expected
            break
        if failure:
            log.warning("%s", failure)

    def _ask_the_cpu(self, call: _Call) -> None:
        """Recompute the GPU's references on the CPU before refusing `call`, since the references may be at fault."""
        cpu = self._backends.get("ort-cpu")
        if not cpu or call.backend in (None, cpu) or call.operations > reference.MOST_OPERATIONS[cpu.name]:
            return
        log.info("At %s, the reference on the GPU is in doubt, so the CPU decides.", call.label)
        for other in self._calls:
            if other.backend is not cpu:
                other.backend, other.expected = None, {}
        self._add_references(cpu)

    def _fault(self, outputs: Feed, expected: reference.Values) -> str | None:
        for name, actual in outputs.items():
            wanted = expected.get(name)
            if wanted and actual.shape != wanted.value.shape:
                return f"{name} has the shape {list(actual.shape)}, expected {list(wanted.value.shape)}"
            if wanted:
                broken = ~actual.isfinite() & wanted.value.isfinite()
            else:  # Inside the graph, a mask may hold infinities.
                broken = (~actual.isfinite() if name in self._outputs else actual.isnan()) & self._expects_finite
            if broken.any():
                return f"{name} has NaN or Inf"
            if wanted and wanted.can_fail and not (verdict := wanted.verdict(actual)):
                return f"the {verdict.measure} of {name} is {verdict.value:.3g}, above the limit of {verdict.limit:.3g}"
        return None

    def _report(self, call: _Call, outputs: Feed) -> None:
        verdicts = [wanted.verdict(outputs[name]) for name, wanted in call.expected.items() if wanted.can_fail]
        if verdicts and call.backend:
            worst = max(verdicts, key=lambda verdict: verdict.value / verdict.limit)
            facts = call.label, call.backend.name, worst.value, worst.limit
            log.info("At %s, the engine matches %s: error %.2g, limit %.2g.", *facts)
            return
        level = logging.INFO if call is self._calls[-1] and len(self._calls) > 1 else logging.WARNING
        log.log(level, "At %s, the engine was checked only for NaN and Inf, since %s.", call.label, _why_unjudged(call))


def _check_within(feed: Feed, profile: Profile) -> None:
    """A model may take fewer sizes than its graph does, as Wan beside CLIP takes only prompts of 512 tokens."""
    for name, (smallest, _, largest) in profile.items():
        shape = list(feed[name].shape)
        if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
            raise InputError(
                f"The model takes {name} in the shape {shape}, but these ranges cover {smallest} to {largest}. "
                "Widen them, or leave them out."
            )


def _why_unjudged(call: _Call) -> str:
    if call.backend is None:
        too_slow = call.operations > reference.MOST_OPERATIONS["ort-cpu"]
        return "a reference would take too long" if too_slow else "it has no reference"
    if any(expected.value.isfinite().any() for expected in call.expected.values()):
        return "the model magnifies rounding too much to compare"
    return "the model gives no finite floating-point value there"


def _infer(runner: Runner, call: _Call, graph: ir.Graph) -> Feed:
    feed = {str(value.name): call.feed[str(value.name)] for value in graph.inputs}
    try:
        runner.hold({name: x for name, x in feed.items() if is_held(name)})
        outputs = runner.infer({name: x for name, x in feed.items() if not is_held(name)})
        return {name: x.cpu() for name, x in outputs.items()}
    except torch.OutOfMemoryError as error:
        raise RequirementError(
            f"The GPU ran out of memory for the new engine at {call.label}, so it was not stored. "
            "Build with a smaller --size or --batch, or with --weight-streaming."
        ) from error
    except RuntimeError as error:  # TensorRT's refusals, and faults that CUDA reports when the host waits
        cause = first_line(error)
        raise RequirementError(
            f"The new engine does not run at {call.label}, so it was not stored: {cause}. Try another --attention."
        ) from error


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.nan_to_num(math.inf), second.nan_to_num(math.inf))
