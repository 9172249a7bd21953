"""What every backend does with a bundle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch

from trt_attn.backends import gpu_plan, memory
from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.errors import RequirementError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.lora.inputs import zeros_for


class Unavailable(RequirementError):
    """Something that a backend needs is absent, so the next may be tried. One that is present and fails stops."""


class Backend(ABC):
    """A bundle on one runtime and device. Making one is quick, and raises `Unavailable` if it cannot run here."""

    name: str
    has_threads = False  # whether a run can be given a thread count
    bounds: Mapping[str, Sequence[int]] = {}  # the smallest and largest value of each dimension that has limits
    weight_budget: int | None = None  # the bytes of streamed weights to keep on the GPU; by default, as many as fit

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.bundle, self.device = bundle, device

    @abstractmethod
    def open(self, model: ir.Model, threads: int = 0) -> Runner:
        """What ships: the bundle's unmodified graph, or its engine."""

    def open_base(self, model: ir.Model, threads: int = 0) -> Runner:
        """The same, with any LoRA inputs held at zero."""
        (runner := self.open(model, threads)).hold(zeros_for(model.graph))
        return runner

    def open_split(self, split: Split) -> SplitRunner:
        """The same model in three parts."""
        return SplitRunner(split, [self.open(graph) for graph in split.graphs.values()])

    def why_unsplittable(self) -> str | None:
        return None

    @abstractmethod
    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        """A part of the graph, run in the same way, for inputs with the shapes of `feed`."""

    def joins_pairs(self, piece: ir.Model) -> bool:
        """Whether that piece runs a FusedQKNormRope and its FlashAttention as one kernel, which neither uses alone."""
        return False

    def gpu_needs(self, bounds: Mapping[str, Sequence[int]]) -> GpuNeeds | None:
        """For calls within those bounds. None if the model's tensors are not on a GPU."""
        return None

    def too_large(self, dimensions: Mapping[str, int] | None = None) -> str | None:
        """Why the whole model does not fit this machine, if it does not: at those sizes, or even at its smallest."""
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
        """Open a piece, and give its outputs on the CPU for each feed. The feeds have equal shapes."""
        no_lora = zeros_for(piece.graph)
        feeds = [
            {str(value.name): {**no_lora, **feed}[str(value.name)] for value in piece.graph.inputs} for feed in feeds
        ]
        return _each_on_cpu(self.open_piece(piece, feeds[0], threads), feeds)

    def run_whole(self, model: ir.Model, feeds: Sequence[Feed], threads: int = 0) -> list[Feed]:
        return _each_on_cpu(self.open_base(model, threads), feeds)


def _each_on_cpu(runner: Runner, feeds: Sequence[Feed]) -> list[Feed]:
    # An output that lies in ONNX Runtime's arena would keep all of it alive.
    return [{name: x.to("cpu", copy=True) for name, x in runner.infer(feed).items()} for feed in feeds]
