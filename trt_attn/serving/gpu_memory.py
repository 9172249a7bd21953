"""Shares out the GPUs' memory: `serve` checks that a version fits, and each of its models follows the same plan."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from trt_attn.backends import gpu_plan, memory
from trt_attn.backends.gpu_plan import GpuPlan
from trt_attn.errors import RequirementError
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.repository import Deployment
from trt_attn.plugins.cuda import device as driver

log = logging.getLogger(__name__)

NO_SECOND_COPY = (
    "text_to_image holds the weights, and the GPU has no room for transformer's own copy. "
    "To serve tensors, deploy to a new folder with --transformer-only."
)
_WORKING_BYTES = 8_000_000_000  # beside the files, for a version that recorded no needs


@dataclass(frozen=True)
class GpuBudget:
    """The bytes that were free on the fullest GPU before the server started. None if the models will use no GPU."""

    available: int | None

    @classmethod
    def for_serving(cls, deployment: Deployment) -> Self:
        """Measure the free memory. Raises RequirementError if `deployment` does not fit in it."""
        uses_gpus = deployment.backend != "python" or (deployment.gpu_needs and torch.cuda.is_available())
        free = {gpu.index: memory.available_on_gpu(gpu.index) for gpu in driver.gpus()} if uses_gpus else {}
        if not (free and deployment.gpu_needs):
            return cls(min(free.values(), default=None))
        fullest = min(free, key=free.__getitem__)
        subject = (
            "This deployment" if len(free) == 1 else f"On GPU {fullest} (see CUDA_VISIBLE_DEVICES), this deployment"
        )
        plan = gpu_plan.plan(deployment.gpu_needs, free[fullest], subject)
        log.info("It will need %s, by estimate.%s", plan, plan.compromises())
        return cls(free[fullest])

    def environment(self) -> dict[str, str]:
        """The variables that pass the budget to the models, which load concurrently and so cannot measure it."""
        return {} if self.available is None else {memory.GPU_BYTES_VARIABLE: str(self.available)}

    def fits_twice(self, deployment: Deployment, weights: Path, pipeline: Path) -> bool:
        """Whether `transformer` can load its own copy of the weights. The paths are the two models' version folders."""
        if self.available is None:
            return True
        if deployment.gpu_needs:
            return _second_copy(deployment.gpu_needs, self.available) is not None
        files = (file for folder in (weights, weights, pipeline) for file in folder.rglob("*") if file.is_file())
        return sum(file.stat().st_size for file in files) + _WORKING_BYTES <= self.available

    def check_swap(self, old: Deployment, new: Deployment) -> None:
        """Both versions are loaded for a while. Raises RequirementError if they would not fit together."""
        if self.available is None or not (old.gpu_needs and new.gpu_needs):
            return
        plans = [gpu_plan.plan(version.gpu_needs, self.available, "It") for version in (old, new) if version.gpu_needs]
        if (needed := sum(plan.total for plan in plans) - gpu_plan.PROCESS_BYTES) > self.available:  # one tritonserver
            raise RequirementError(
                f"Beside the version being served it needs about {gpu_plan.gigabytes(needed)} of GPU memory, but the "
                f"GPU has {gpu_plan.gigabytes(self.available)} for both. Restart the server to load it."
            )


def plan_on(device: torch.device, deployment: Deployment, is_second_copy: bool = False) -> GpuPlan:
    """The memory plan for one of a version's Python models. Raises RequirementError if it does not fit.

    Under a tritonserver that `serve` did not start, the plan assumes the whole GPU.
    """
    if device.type != "cuda" or deployment.gpu_needs is None:
        return GpuPlan({})
    available = memory.stated_gpu_bytes() or memory.on_gpu(device.index).total
    if not is_second_copy:
        return gpu_plan.plan(deployment.gpu_needs, available, "This deployment")
    if plan := _second_copy(deployment.gpu_needs, available):
        return plan
    raise RequirementError(NO_SECOND_COPY)


def _second_copy(needs: GpuNeeds, available: int) -> GpuPlan | None:
    """The plan for `transformer` in what `text_to_image` leaves free, or None if that is too little."""
    try:
        left = available - gpu_plan.plan(needs, available, "It").total + gpu_plan.PROCESS_BYTES  # one tritonserver
        return gpu_plan.plan(needs.model_copy(update={"pipeline": None}), left, "It")
    except gpu_plan.DoesNotFit:
        return None
