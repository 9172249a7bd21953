"""The relay before Triton's HTTP port, with a server in Triton's place that echoes what it gets."""

import re
import socket
import socketserver
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_attn.serving.relay import Relay
from trt_attn.serving.web_pages import PageFilter

FROM_A_PAGE = b"POST /v2 HTTP/1.1\r\nOrigin: https://elsewhere.example\r\n\r\n"
PIECES = st.lists(st.binary(min_size=1) | st.sampled_from([FROM_A_PAGE, b"0\r\n\r\n"]), max_size=3)


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        while data := self.rfile.read1():
            self.wfile.write(data)


@contextmanager
def running_relay():
    """Gives the relay and its address."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/http", Echo) as echo,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        relay = Relay({Path(folder, "http"): listener}, PageFilter(frozenset()))
        try:
            yield relay, listener.getsockname()
        finally:
            relay.stop()
            echo.shutdown()


def read_all(client):
    with client.makefile("rb") as answer:
        return answer.read()


@pytest.fixture(scope="module")
def exchange():
    def exchange(sent):
        with socket.create_connection(address, timeout=60) as client:
            client.sendall(sent)
            client.shutdown(socket.SHUT_WR)
            return read_all(client)

    with running_relay() as (_, address):
        yield exchange


def with_length(pieces):
    body = b"".join(pieces)
    return b"POST /v2 HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def in_chunks(pieces, extension, trailer):
    chunks = b"".join(b"%x%b\r\n%b\r\n" % (len(piece), extension, piece) for piece in pieces)
    return b"POST /v2 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (chunks, trailer)


REQUESTS = st.builds(with_length, PIECES) | st.builds(
    in_chunks, PIECES, st.sampled_from([b"", b";a=b"]), st.sampled_from([b"", b"Digest: a\r\n"])
)


@given(requests=st.lists(REQUESTS, max_size=3).map(b"".join))
def test_requests_pass_unchanged_and_a_web_pages_after_them_does_not(exchange, requests):
    assert exchange(requests) == requests
    answer = exchange(requests + FROM_A_PAGE)
    assert re.subn(rb"HTTP/1.1 403.*?port\.\"}", b"", answer, flags=re.DOTALL) == (requests, 1)


@pytest.mark.parametrize("rest", [b"Content-Length: many\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nmany\r\n"])
def test_a_body_of_unknown_length_gets_400(exchange, rest):
    assert exchange(b"POST /v2 HTTP/1.1\r\n" + rest).count(b"HTTP/1.1 400") == 1


def test_finish_closes_an_idle_connection_and_lets_a_request_arrive_whole():
    request = with_length([b"body"])
    with (
        running_relay() as (relay, address),
        socket.create_connection(address, timeout=60) as idle,
        socket.create_connection(address, timeout=60) as busy,
    ):
        for client, sent in ((idle, request), (busy, request[:-2])):
            client.sendall(sent)
            assert b"".join(client.recv(1) for _ in sent) == sent
        relay.finish()
        assert read_all(idle) == b""
        busy.sendall(request[-2:])
        assert read_all(busy) == request[-2:]
