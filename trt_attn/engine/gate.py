"""Lets an engine into its bundle only once it has passed its check, wherever it can run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir
import torch

from trt_attn.backends import devices, memory
from trt_attn.backends.base import Unavailable
from trt_attn.backends.profile import profile_of
from trt_attn.backends.runner import Runner
from trt_attn.backends.shared_weights import SharedMemory
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.backends.tensorrt import timing_cache
from trt_attn.backends.tensorrt.attention_options import ATTENTIONS, AttentionBuildOptions, why_unsuited
from trt_attn.backends.tensorrt.backend import build_runner
from trt_attn.backends.tensorrt.runner import load_plans
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.engine.check import EngineCheck, Failure
from trt_attn.errors import RequirementError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import BuildConfig, GpuRun
from trt_attn.ops.nodes import fused_nodes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gate:
    bundle: Bundle
    toolchain: Toolchain
    config: BuildConfig
    split: Split | None  # the engine's three parts, for step caching

    def admit_new(self, build: Callable[[], list[Any]]) -> tuple[list[Any], GpuRun | None]:
        """Build the engine's plans and check them. Raises RequirementError, naming the first wrong block."""
        if (device := self._device()) is None:
            return build(), None
        check = EngineCheck(self.bundle, self.config.bounds, device)
        plans = build()
        outcome = self._run(check, plans, device)
        if isinstance(outcome, Failure):
            del plans  # The plans are as large as the weights, and finding the block builds more engines.
            self._refuse(check, outcome, "It was not stored, and any earlier engine stays in use.")
        return plans, outcome

    def admit_stored(self, path: Path) -> GpuRun | None:
        """Check an engine that was stored where it could not run. If it is wrong, remove it and raise an error."""
        if (device := self._device()) is None:
            return None
        check = EngineCheck(self.bundle, self.config.bounds, device)
        with engines.mapped(path) as plans:
            outcome = self._run(check, plans, device)
        if isinstance(outcome, Failure):
            engines.remove(path)
            self._refuse(check, outcome, f"{path.name}, which had never run, was removed.")
        return outcome

    def _device(self) -> torch.device | None:
        if self.toolchain.gpu is None:
            log.info("The engine is not run or checked, since nothing here runs TensorRT-RTX's engines.")
            return None
        try:
            return devices.cuda(self.toolchain.gpu.index)
        except Unavailable as reason:
            log.warning("The engine is not run or checked, since %s. The same build then checks it.", reason)
            return None

    def _run(self, check: EngineCheck, plans: Sequence[Any], device: torch.device) -> GpuRun | Failure:
        weights = SharedMemory().stored(self.bundle, device)
        runners = load_plans(self.toolchain.trt, plans, device, self.config, "the new engine", weights=weights)
        failure = check.run(SplitRunner(self.split, runners) if self.split else runners[0])
        activation_bytes = max(runner.activation_bytes for runner in runners)
        del runners, weights
        torch.cuda.empty_cache()  # PyTorch would keep the largest shapes' activations for the life of the process.
        return failure or GpuRun(activation_bytes=activation_bytes, gpu_bytes=memory.on_gpu(device.index).total)

    def _refuse(self, check: EngineCheck, failure: Failure, consequence: str) -> NoReturn:
        log.warning("The engine is wrong: %s. Looking for the first wrong block.", failure.description)
        try:
            stage = check.first_wrong_stage(failure, self._open_part)
            place = f"The first wrong block is {stage}." if stage else "No smaller engine repeats the fault."
        except RequirementError as error:
            place = f"The first wrong block could not be found ({str(error).rstrip('.')})."
        finally:
            timing_cache.forget(self.toolchain)
        remedy, graph = "narrower ranges, or a newer TensorRT", self.bundle.shared_model.graph
        others = [name for name in ATTENTIONS if name != self.config.attention and not why_unsuited(graph, name)]
        if others and fused_nodes(graph):
            remedy = f"--attention {' or '.join(others)}, {remedy}"
        raise RequirementError(
            f"TensorRT {self.config.version} built a wrong engine: {failure.description}. {place} {consequence} "
            f"Try {remedy}."
        )

    def _open_part(self, part: ir.Model) -> Runner:
        torch.cuda.empty_cache()  # TensorRT's builder cannot use what PyTorch keeps.
        profile = profile_of(part.graph, self.config.bounds)
        build_options = AttentionBuildOptions.of(self.config)
        return build_runner(
            part, profile, self.toolchain, build_options, self.bundle.path, self.config.weight_streaming
        )
