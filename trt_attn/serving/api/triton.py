"""Asks Triton's `text_to_image` for an image. It uses gRPC, since only there does Triton notice a cancellation."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from trt_attn.errors import InputError
from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.serving import protocol, spool
from trt_attn.serving.api.errors import ApiError, unavailable

log = logging.getLogger(__name__)

_NUMPY = {"int32": np.int32, "int64": np.int64, "fp32": np.float32}
_CHANNEL = {"grpc.max_send_message_length": -1, "grpc.max_receive_message_length": -1, "grpc.enable_http_proxy": 0}
_RETRY_SECONDS, _RETRIES = 0.02, 3
_CANCELLED_SECONDS = 1  # for which a cancelled request may still fill Triton's queue


class Picture(NamedTuple):
    png: bytes
    seed: int
    version: int


class QueueFull(Exception):
    """Clients of Triton's own routes have filled its queue."""


class Triton:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, list(_CHANNEL.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._cancelled_at = 0.0

    def close(self) -> None:
        self._channel.close()

    def instances(self, version: int) -> int:
        """The number of instances of `text_to_image`, on all GPUs together. Blocks while it asks Triton."""
        request = service_pb2.ModelConfigRequest(name=TEXT_TO_IMAGE, version=str(version))
        groups = self._stub.ModelConfig(request, timeout=30).config.instance_group
        return sum(group.count * max(1, len(group.gpus)) for group in groups)

    async def draw(self, inputs: Mapping[str, Any], seed: int, spooled: str | None) -> Picture:
        """Ask Triton for one picture. `spooled` names the spool's subfolder with the files to edit."""
        request = _request({**inputs, "seed": seed})
        tries = 0
        if spooled:
            request.parameters[spool.PARAMETER].string_param = spooled
        while True:
            try:
                response = await self._infer(request)
                return Picture(response.raw_output_contents[0], seed, int(response.model_version))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # The version has changed since the API's check.
                    raise InputError(error.details()) from error
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND):
                    # The details may quote the prompt, so only the client gets them. The model logs where it failed.
                    log.warning("An image failed with %s.", error.code().name)
                    raise ApiError(500, None, error.details()) from error
                tries += 1
                if tries > _RETRIES and time.monotonic() > self._cancelled_at + _CANCELLED_SECONDS:
                    if protocol.QUEUE_FULL in error.details():
                        raise QueueFull from error
                    raise unavailable(f"Triton is unavailable: {error.details()}") from error
            await asyncio.sleep(_RETRY_SECONDS)

    async def _infer(self, request: Any) -> Any:
        """grpc.aio would be shorter, but it breaks where a process runs two servers, each with its event loop."""
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        call = self._stub.ModelInfer.future(request)
        call.add_done_callback(lambda _: call.cancelled() or loop.call_soon_threadsafe(done.set))
        try:
            await done.wait()
        finally:
            if call.cancel():
                self._cancelled_at = time.monotonic()
        return call.result()


def _request(inputs: Mapping[str, Any]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=TEXT_TO_IMAGE, outputs=[{"name": "png"}])
    for name, value in inputs.items():
        dtype = (protocol.REQUEST | protocol.LORA)[name].dtype
        array = np.frombuffer(value, np.uint8) if dtype == "uint8" else np.array(value, _NUMPY[dtype], ndmin=1)
        request.inputs.add(name=name, datatype=dtype.upper(), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request
