"""Holds Triton's HTTP and metrics ports, because Triton cannot check `Host` or `Origin`.

Triton listens on Unix sockets, which no browser can reach. Requests that pass are relayed to them byte for byte.
"""

import asyncio
import http.client
import io
import json
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from trt_attn.serving.web_pages import PageFilter

_BUFFER_BYTES = 2**18
_SEND_SECONDS = 2  # after Triton has ended, for its last answers to leave
_HEALTH_PROBE = b"GET /v2/health/"  # A load balancer may send any Host.
_UNTIL_CLOSED = sys.maxsize
_CRLF = b"\r\n"


class Relay:
    def __init__(self, listeners: Mapping[Path, socket.socket], pages: PageFilter) -> None:
        """Relays from each listener to the Unix socket at its path, on a thread of its own."""
        self._pages = pages
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()
        self._between_requests: set[asyncio.Task[None]] = set()  # `_relay_requests` tasks that await a request
        self._finishing = False
        self._thread = threading.Thread(target=self._run, args=(listeners,), name="trt-attn relay", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Close each connection once its request has been answered. Triton does not exit while one is open."""
        self._loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self._finishing = True
        for task in self._between_requests:
            task.cancel()

    def stop(self) -> None:
        """Call this once, after Triton has ended."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self, listeners: Mapping[Path, socket.socket]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listeners))

    async def _serve(self, listeners: Mapping[Path, socket.socket]) -> None:
        servers = [
            await asyncio.start_server(
                partial(self._accept, path), sock=listener, limit=_BUFFER_BYTES, backlog=socket.SOMAXCONN
            )
            for path, listener in listeners.items()
        ]
        await self._stopping.wait()
        for server in servers:
            server.close()
        if self._connections:
            await asyncio.wait(self._connections, timeout=_SEND_SECONDS)

    def _accept(self, path: Path, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._relay(path, from_client, to_client))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _relay(self, path: Path, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError):  # While Triton loads its models, the socket is not there yet.
            to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            to_client.transport.set_write_buffer_limits(0)  # so that `drain` waits for the last byte
            from_triton, to_triton = await asyncio.open_unix_connection(path, limit=_BUFFER_BYTES)
            requests = asyncio.create_task(self._relay_requests(from_client, to_triton, to_client))
            try:
                await _copy(from_triton, to_client, _UNTIL_CLOSED)
            finally:
                requests.cancel()
                to_triton.close()

    async def _relay_requests(
        self, from_client: asyncio.StreamReader, to_triton: asyncio.StreamWriter, to_client: asyncio.StreamWriter
    ) -> None:
        """Checks every request, since browsers and proxies reuse connections."""
        try:
            while not self._finishing:
                head = await self._next_head(from_client)
                headers = http.client.parse_headers(io.BytesIO(head.partition(b"\r\n")[2]))
                refusal = self._pages.refusal(headers["host"], headers["origin"])
                if refusal and not head.startswith(_HEALTH_PROBE):
                    to_client.write(_error(HTTPStatus.FORBIDDEN, refusal))
                    await _copy_body(headers, from_client, None)  # Closing on unread bytes would reset the connection.
                    return
                to_triton.write(head)
                await _copy_body(headers, from_client, to_triton)
        except (ValueError, asyncio.LimitOverrunError, http.client.HTTPException):
            to_client.write(_error(HTTPStatus.BAD_REQUEST, "The request's headers or chunks are not valid HTTP."))
        except (OSError, EOFError):
            pass  # One side has closed.
        finally:
            with suppress(OSError):
                to_triton.write_eof()  # Triton then closes after its last answer, which the client may still read.

    async def _next_head(self, from_client: asyncio.StreamReader) -> bytes:
        """A request's first line and headers. `finish` cancels the wait for them."""
        task = asyncio.current_task()
        assert task is not None
        self._between_requests.add(task)
        try:
            return await from_client.readuntil(_CRLF * 2)
        finally:
            self._between_requests.discard(task)


async def _copy_body(
    headers: http.client.HTTPMessage, source: asyncio.StreamReader, destination: asyncio.StreamWriter | None
) -> None:
    """Copies exactly one request's body. With no destination it is dropped."""
    if "chunked" not in headers.get("transfer-encoding", "").lower():
        await _copy(source, destination, int(headers.get("content-length", 0)))
        return

    async def copy_line() -> bytes:
        line = await source.readuntil(_CRLF)
        if destination:
            destination.write(line)
        return line

    while chunk_bytes := int((await copy_line()).partition(b";")[0], 16):
        await _copy(source, destination, chunk_bytes + len(_CRLF))
    while await copy_line() != _CRLF:  # Trailers end with an empty line.
        pass


async def _copy(source: asyncio.StreamReader, destination: asyncio.StreamWriter | None, length: int) -> None:
    """Copies `length` bytes, or fewer if `source` closes. With no destination they are dropped."""
    while length > 0 and (data := await source.read(min(length, _BUFFER_BYTES))):
        length -= len(data)
        if destination:
            destination.write(data)
            await destination.drain()


def _error(status: HTTPStatus, message: str) -> bytes:
    """A response in the shape of Triton's errors."""
    body = json.dumps({"error": message})
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
