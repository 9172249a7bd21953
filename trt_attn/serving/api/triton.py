"""Asks Triton's `text_to_image` for an image. It uses gRPC, since only there does Triton notice a cancellation."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
from anyio import to_thread
from tritonclient.grpc import service_pb2, service_pb2_grpc

from trt_attn.errors import InputError
from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.serving import network, protocol
from trt_attn.serving.api.errors import INTERRUPTED, ApiError, unavailable

log = logging.getLogger(__name__)

_NUMPY = {"int32": np.int32, "int64": np.int64, "fp32": np.float32, "fp64": np.float64}
_CHANNEL = {"grpc.max_send_message_length": -1, "grpc.max_receive_message_length": -1, "grpc.enable_http_proxy": 0}
_RETRY_SECONDS, _RETRIES = 0.02, 3
_CANCELLED_SECONDS = 1  # for which a cancelled request may still fill Triton's queue
_FREEING_SECONDS = 0.05  # after its answer, in which an instance may not count as free yet
_NUDGE_SECONDS, _NUDGES = 0.02, 3
_WAITING = re.compile(rf'^nv_inference_pending_request_count{{model="{TEXT_TO_IMAGE}".* [1-9]'.encode(), re.MULTILINE)


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width, channels]. The GPU's process leaves the encoding to this one.
    seed: int
    version: int


class QueueFull(Exception):
    """Clients of Triton's own routes have filled its queue."""


class Triton:
    def __init__(self, address: str, metrics_address: str) -> None:
        self._metrics_address = metrics_address
        self._channel = grpc.insecure_channel(address, list(_CHANNEL.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._cancelled_at = self._answered_at = 0.0

    def close(self) -> None:
        self._channel.close()

    def instances(self, version: int) -> int:
        """The number of instances of `text_to_image`, on all GPUs together. Blocks while it asks Triton."""
        request = service_pb2.ModelConfigRequest(name=TEXT_TO_IMAGE, version=str(version))
        groups = self._stub.ModelConfig(request, timeout=30).config.instance_group
        return sum(group.count * max(1, len(group.gpus)) for group in groups)

    async def draw(self, inputs: Mapping[str, Any], seed: int, parameters: Mapping[str, str | int]) -> Picture:
        response = await self.infer({**inputs, "seed": seed}, parameters, ["pixels"])
        pixels = np.frombuffer(response.raw_output_contents[0], np.uint8).reshape(response.outputs[0].shape)
        return Picture(pixels, seed, int(response.model_version))

    async def infer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, str | int], outputs: Sequence[str]
    ) -> Any:
        """Triton's response. Cancelling the task cancels the request. Raises InputError, QueueFull or ApiError."""
        request = _request(inputs, parameters, outputs)
        tries = 0
        while True:
            try:
                return await self._send(request)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # The version has changed since the API's check.
                    raise InputError(error.details()) from error
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND):
                    # The details may quote the prompt, so only the client gets them. The model logs where it failed.
                    log.warning("A request failed in Triton with %s.", error.code().name)
                    code = INTERRUPTED if error.details().startswith(protocol.MODEL_DEAD) else None
                    raise ApiError(500, code, error.details()) from error
                tries += 1
                if tries > _RETRIES and time.monotonic() > self._cancelled_at + _CANCELLED_SECONDS:
                    if protocol.QUEUE_FULL in error.details():
                        raise QueueFull from error
                    raise unavailable(f"Triton is unavailable: {error.details()}") from error
            await asyncio.sleep(_RETRY_SECONDS)

    async def _send(self, request: Any) -> Any:
        """grpc.aio would be shorter, but it breaks where a process runs two servers, each with its event loop."""
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        call = self._stub.ModelInfer.future(request)
        call.add_done_callback(lambda _: call.cancelled() or loop.call_soon_threadsafe(done.set))
        follows_closely = time.monotonic() < self._answered_at + _FREEING_SECONDS
        nudging = asyncio.create_task(self._nudge()) if follows_closely else None
        try:
            await done.wait()
        finally:
            if nudging:
                nudging.cancel()
            if call.cancel():
                self._cancelled_at = time.monotonic()
        self._answered_at = time.monotonic()
        return call.result()

    async def _nudge(self) -> None:
        """Triton leaves a request in its bounded queue for 0.5 s if no instance was free at the moment that it came.

        Only another request wakes the queue sooner. This one times out at once, so no model runs it.
        """
        for _ in range(_NUDGES):
            await asyncio.sleep(_NUDGE_SECONDS)
            metrics = await to_thread.run_sync(network.get, self._metrics_address, "/metrics")
            if not _WAITING.search(metrics or b""):
                return
            call = self._stub.ModelInfer.future(_request({"prompt": b"-"}, protocol.NUDGE, ["version"]))
            call.add_done_callback(lambda _: None)  # gRPC cancels a call that nothing refers to.


def _request(inputs: Mapping[str, Any], parameters: Mapping[str, str | int], outputs: Sequence[str]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=TEXT_TO_IMAGE, outputs=[{"name": name} for name in outputs])
    for name, setting in parameters.items():
        setattr(request.parameters[name], "string_param" if isinstance(setting, str) else "int64_param", setting)
    for name, value in inputs.items():
        dtype = (protocol.REQUEST | protocol.LORA)[name].dtype
        array = np.frombuffer(value, np.uint8) if dtype == "uint8" else np.array(value, _NUMPY[dtype], ndmin=1)
        request.inputs.add(name=name, datatype=dtype.upper(), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request
