"""Receives requests' bodies into a bounded amount of memory, in which a stalled upload cannot keep others out."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request

from trt_attn.serving.api.errors import ApiError

_READ_SECONDS = 120
_STALL_SECONDS, _PROGRESS_BYTES = 0.5, 2**16  # An upload has stalled if it takes longer to send that many bytes.


class Arrival:
    """One request's body, from its first byte until the request has been checked."""

    def __init__(self, most_bytes: int) -> None:
        # A mapping takes memory only where it is written, and returns all of it. Growing buffers fragment the heap.
        self._buffer = mmap.mmap(-1, most_bytes, flags=mmap.MAP_PRIVATE)
        self.size = self.counted_bytes = 0
        self.is_complete = False
        self.progressed_at = time.monotonic()
        self.reading = anyio.CancelScope()  # Cancelling it refuses the request.

    def add(self, chunk: bytes) -> None:
        if (self.size + len(chunk)) // _PROGRESS_BYTES > self.size // _PROGRESS_BYTES:
            self.progressed_at = time.monotonic()
        self.size += self._buffer.write(chunk)

    def take(self) -> bytes:
        """The body, which can be taken only once."""
        with self._buffer:
            return self._buffer[: self.size]

    def discard(self) -> None:
        self._buffer.close()


class Arrivals:
    """The bodies being received. Only bytes that have arrived count, not those that a header announces.

    Use it only on the event loop.
    """

    def __init__(self, most_body_bytes: int, most_total_bytes: int, most_requests: int) -> None:
        self._most_body_bytes, self._most_total_bytes = most_body_bytes, most_total_bytes
        self._least_counted = most_total_bytes // most_requests
        self._arrivals: list[Arrival] = []  # oldest first
        self.total_bytes = 0

    @contextmanager
    def room(self) -> Iterator[Arrival]:
        """Room for one body, which counts toward the total until the block ends."""
        arrival = Arrival(self._most_body_bytes)
        self._arrivals.append(arrival)
        try:
            yield arrival
        finally:
            self._release(arrival)

    async def receive(self, request: Request, arrival: Arrival) -> None:
        """Fills `arrival`. Raises ApiError if the body is too large or too slow, or has lost its room."""
        self._check_size(int(request.headers.get("content-length", 0)))
        with anyio.move_on_after(_READ_SECONDS) as timeout, arrival.reading:
            async for chunk in request.stream():
                if arrival.reading.cancel_called:
                    break
                self._check_size(arrival.size + len(chunk))
                arrival.add(chunk)
                self._count(arrival)
        if arrival.reading.cancel_called:
            raise ApiError(429, "uploads_full", "Too many requests are arriving at once. Try again.", retry_after=1)
        if timeout.cancelled_caught:
            raise ApiError(408, "request_timeout", f"The body did not arrive within {_READ_SECONDS} s.")
        arrival.is_complete = True

    def _check_size(self, size: int) -> None:
        if size > self._most_body_bytes:
            raise ApiError(413, "request_too_large", f"The body is over the limit of {self._most_body_bytes:,} bytes.")

    def _count(self, arrival: Arrival) -> None:
        """Past the total, refuses stalled uploads first, and then the newest, so that the oldest get to finish."""
        counted = max(arrival.size, self._least_counted)
        self.total_bytes += counted - arrival.counted_bytes
        arrival.counted_bytes = counted
        while self.total_bytes > self._most_total_bytes:
            incomplete = [other for other in self._arrivals if other.counted_bytes and not other.is_complete]
            idlest = min(incomplete, key=lambda other: other.progressed_at)
            refused = idlest if time.monotonic() - idlest.progressed_at > _STALL_SECONDS else incomplete[-1]
            refused.reading.cancel()
            self._release(refused)

    def _release(self, arrival: Arrival) -> None:
        if arrival in self._arrivals:
            self._arrivals.remove(arrival)
            self.total_bytes -= arrival.counted_bytes
            arrival.discard()
