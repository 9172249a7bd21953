"""The API's queue. Requests wait here, not in Triton, so that one can leave at no cost."""

import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from trt_attn.serving.api.errors import ApiError

_MOST_UPLOAD_BYTES = 150 * 2**20  # of all the requests that wait or run


class Queue:
    """The admitted requests. Use it only on the event loop; other threads may read its counts."""

    def __init__(self) -> None:
        self.admitted = self.running = self._upload_bytes = 0
        self._most_waiting = 0
        self._instances = anyio.CapacityLimiter(1)
        self._usual_seconds = 0.0

    def resize(self, most_waiting: int, instances: int) -> None:
        """With `most_waiting` 0 there is no bound, as in Triton."""
        self._most_waiting, self._instances.total_tokens = most_waiting, instances

    def full(self) -> ApiError:
        return self._refusal(
            f"The queue is full, at {self._most_waiting} requests. Try again, or deploy with a higher --max-queue."
        )

    def _refusal(self, message: str) -> ApiError:
        until_a_place_is_free = max(1, math.ceil(self._usual_seconds / self._instances.total_tokens))
        return ApiError(429, "queue_full", message, retry_after=until_a_place_is_free)

    @contextmanager
    def place(self, upload_bytes: int) -> Iterator[None]:
        """Hold a place in the queue during the block. Raises ApiError if there is no room."""
        if self._most_waiting and self.admitted >= self._most_waiting + self._instances.total_tokens:
            raise self.full()
        if self._upload_bytes + upload_bytes > _MOST_UPLOAD_BYTES:
            raise self._refusal(
                f"The queue has room for {_MOST_UPLOAD_BYTES:,} bytes of images, and is full. Try again."
            )
        with self.accepted_place(upload_bytes):
            yield

    @contextmanager
    def accepted_place(self, upload_bytes: int = 0) -> Iterator[None]:
        """Hold a place even past the bound, for a job that was accepted before a restart."""
        self.admitted += 1
        self._upload_bytes += upload_bytes
        try:
            yield
        finally:
            self.admitted -= 1
            self._upload_bytes -= upload_bytes

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for a free instance, first come, first served, and hold it during the block."""
        async with self._instances:
            self.running += 1
            start = time.monotonic()
            try:
                yield
            finally:
                self.running -= 1
            seconds = time.monotonic() - start
            self._usual_seconds = (3 * (self._usual_seconds or seconds) + seconds) / 4
