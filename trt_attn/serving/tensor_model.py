"""What the model `transformer` does with its requests: the graph's own inputs and outputs."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.choice import open_step
from trt_attn.backends.limits import Limits
from trt_attn.backends.step import Step
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.repository import BUNDLE
from trt_attn.serving import gpu_memory, python_backend
from trt_attn.serving.loras import DeployedLoras, parse_choice
from trt_attn.serving.python_backend import Result
from trt_attn.serving.stored import StoredVersion

Feed = dict[str, Tensor]


class TensorModel(python_backend.Model):
    def __init__(self, arguments: dict[str, str], stored: StoredVersion, is_second_copy: bool) -> None:
        """This is `load` without the diffusers interface. With `is_second_copy`, `text_to_image` has the first."""
        super().__init__(arguments, stored)
        # PyTorch only checks and copies here, and idle threads would spin beside the backend's.
        torch.set_num_threads(1)
        self.folder, self.is_second_copy = stored.own, is_second_copy
        self.limits = Limits.of_deployment(self.deployment.ranges, self.deployment.patch)
        self.loras = DeployedLoras(self.folder, self.deployment.loras or ())

    @cached_property
    def step(self) -> Step:
        deployment = self.deployment
        budget = gpu_memory.plan_on(self.place, deployment, self.is_second_copy).weight_budget
        device = self.place if self.place.type == "cuda" and deployment.runtime != "ort-cpu" else None
        return open_step(Bundle.open(self.folder / BUNDLE), deployment.runtime, device, deployment.cuda_graph, budget)

    def run(self, requests: list[Any]) -> list[Result]:
        """There are several requests only where Triton batches them. A bad one is left out of the batch."""
        responses: dict[int, Result] = {}
        batches: dict[object, dict[int, Feed]] = defaultdict(dict)
        choices: dict[int, dict[str, float]] = {}
        for index, request in enumerate(requests):
            try:
                inputs = python_backend.inputs_of(request)
                lora = inputs.pop("lora", None) if self.deployment.loras is not None else None
                choices[index] = parse_choice(python_backend.to_bytes(lora), self.loras.names)
                feed = self._checked(inputs) if self.deployment.output else inputs
                shapes = tuple(feed[name].shape[1:] for name in self.deployment.inputs)
                batches[shapes if self.deployment.batches else index][index] = feed
            except Exception as error:
                responses[index] = error
        for batch in batches.values():
            try:
                self.loras.apply(self.step, choices[min(batch)])  # With LoRAs, a batch is one request.
                responses |= zip(batch, map(self._result, self._run(list(batch.values()))), strict=True)
            except Exception as error:
                responses |= dict.fromkeys(batch, error)
        return [responses[index] for index in range(len(requests))]

    def _checked(self, feed: Feed) -> Feed:
        """What a diffusion transformer adds to the step's own checks. A module may use infinities, as in a mask."""
        dimensions = dict(self.step.signature.measure(feed))
        padded = self.deployment.padded_text
        if padded and padded[0] <= dimensions["text_tokens"] <= padded[1]:  # --text-tokens does not count padding.
            del dimensions["text_tokens"]
        self.limits.check(dimensions)
        for name, tensor in feed.items():
            if not _finite(tensor):
                raise InputError(f"{name} holds NaN or Inf, expected finite values.")
        return feed

    def _run(self, feeds: list[Feed]) -> list[Feed]:
        """Each request's outputs. Requests are joined only where every tensor starts with the batch axis."""
        if len(feeds) == 1:
            return [{name: x.cpu() for name, x in self.step.infer(feeds[0]).items()}]
        (outputs,) = self._run([{name: torch.cat([feed[name] for feed in feeds]) for name in feeds[0]}])
        sizes = [len(next(iter(feed.values()))) for feed in feeds]
        shares = zip(*(x.split(sizes) for x in outputs.values()), strict=True)
        return [dict(zip(outputs, share, strict=True)) for share in shares]

    def _result(self, outputs: Feed) -> Result:
        if self.deployment.output and not all(map(_finite, outputs.values())):
            return RequirementError("The result is not finite. Check the inputs' scale; for fp16, try bf16.")
        return outputs


def _finite(tensor: Tensor) -> bool:
    """Whether every element is finite, in one pass and with no temporary: the extremes are NaN if any element is."""
    return not tensor.is_floating_point() or all(end.isfinite() for end in tensor.aminmax())
