"""The interface that every backend implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import onnx_ir as ir
import torch

from trt_attn.backends import gpu_plan, memory
from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.shared_weights import SharedMemory
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.errors import RequirementError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.lora.inputs import zeros_for


class Unavailable(RequirementError):
    """A backend's requirement is missing, so the next backend may be tried. Any other error stops the search."""


class Backend(ABC):
    """A bundle on one runtime and device. Construction is quick, and raises `Unavailable` if it cannot run here."""

    name: str
    has_threads = False  # whether a run can be given a thread count
    bounds: Mapping[str, Sequence[int]] = {}  # the smallest and largest value of each dimension that has limits
    weight_budget: int | None = None  # the bytes of streamed weights to keep on the GPU; by default, as many as fit

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.bundle, self.device = bundle, device
        self._shared: SharedMemory | None = None

    def sharing(self, shared: SharedMemory) -> Self:
        """This backend, for one of the graphs of a model that have `shared` in common."""
        (backend := copy.copy(self))._shared = shared
        return backend

    @property
    def shared(self) -> SharedMemory:
        """For a graph that is loaded alone this is new, and so is freed with the runner."""
        return self._shared or SharedMemory()

    @abstractmethod
    def open(self, model: ir.Model, threads: int = 0) -> Runner:
        """Load the model as it ships: the bundle's unmodified graph, or its engine."""

    def open_base(self, model: ir.Model, threads: int = 0) -> Runner:
        """Like `open`, with any LoRA inputs held at zero."""
        runner = self.open(model, threads)
        runner.hold(zeros_for(model.graph))
        return runner

    def open_split(self, split: Split) -> SplitRunner:
        """Load the model as the three parts that step caching needs."""
        return SplitRunner(split, [self.open(graph) for graph in split.graphs.values()])

    def why_unsplittable(self) -> str | None:
        return None

    @abstractmethod
    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        """Load a subgraph to run as the whole model would, for inputs with the shapes of `feed`."""

    @property
    def lowers_attention(self) -> bool:
        """Whether attention runs as standard ONNX, and not on our kernels."""
        return self.bundle.manifest.options.portable

    def joins_pairs(self, piece: ir.Model) -> bool:
        """Whether `piece` runs a FusedQKNormRope and its FlashAttention as one kernel, which neither op uses alone."""
        return False

    def gpu_needs(self, bounds: Mapping[str, Sequence[int]]) -> GpuNeeds | None:
        """The GPU memory needed for calls within `bounds`. None if the model's tensors are not on a GPU."""
        return None

    def too_large(self, dimensions: Mapping[str, int] | None = None) -> str | None:
        """Why the whole model does not fit this machine, or None if it fits. Missing dimensions take their minimum."""
        sizes = {name: ends[0] for name, ends in self.bounds.items()} | dict(dimensions or {})
        if needs := self.gpu_needs({name: [size] for name, size in sizes.items()}):
            try:
                gpu_plan.plan(needs, memory.available_on_gpu(self.device.index), "it")
            except gpu_plan.DoesNotFit as error:
                return str(error).rstrip(".")
        return None

    def limits(self) -> Limits | None:
        return None

    def run(self, piece: ir.Model, feeds: Sequence[Feed], threads: int = 0) -> list[Feed]:
        """Run a subgraph on each feed, and return the outputs on the CPU. The feeds must have equal shapes."""
        no_lora = zeros_for(piece.graph)
        feeds = [
            {str(value.name): {**no_lora, **feed}[str(value.name)] for value in piece.graph.inputs} for feed in feeds
        ]
        return _each_on_cpu(self.open_piece(piece, feeds[0], threads), feeds)

    def run_whole(self, model: ir.Model, feeds: Sequence[Feed], threads: int = 0) -> list[Feed]:
        return _each_on_cpu(self.open_base(model, threads), feeds)


def _each_on_cpu(runner: Runner, feeds: Sequence[Feed]) -> list[Feed]:
    # Copy, because an output inside ONNX Runtime's arena would keep the whole arena alive.
    return [{name: x.to("cpu", copy=True) for name, x in runner.infer(feed).items()} for feed in feeds]
