"""The server's addresses and ports."""

import errno
import http.client
import ipaddress
import json
import socket
from contextlib import closing
from typing import NamedTuple

from trt_attn.errors import InputError, RequirementError


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address


Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def resolve(host: str) -> Address:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot resolve --host {host!r}; use an address of this machine, like 127.0.0.1.") from error


def loopback_like(address: Address) -> Address:
    return ipaddress.ip_address("::1" if address.version == 6 else "127.0.0.1")


def reachable(address: Address, port: int) -> str:
    """HOST:PORT for a client on this machine."""
    return f"{bracketed(str(loopback_like(address) if address.is_unspecified else address))}:{port}"


def listen(name: str, address: Address, port: int) -> socket.socket:
    """Listen on the port of `--NAME-port`. Raises RequirementError if it is taken, InputError for other failures."""
    if not 0 <= port <= 65535:
        raise InputError(f"--{name}-port is {port}; use 1 to 65535, or 0 for any free port.")
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(address), port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise RequirementError(f"Port {port} on {address} is taken. Choose another --{name}-port.") from error
        raise InputError(f"Cannot listen on {address}:{port} ({error}). Check --host and --{name}-port.") from error


def reserve(listener: socket.socket) -> socket.socket:
    """Close `listener`, and hold its port for a server that will listen there, so that no bind to port 0 gets it."""
    address, reserved = listener.getsockname(), socket.socket(listener.family)
    listener.close()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(address)
    return reserved


def get(address: str, route: str, method: str = "GET") -> bytes | None:
    """Ask Triton for `route`. Returns the body, or None unless the answer is 200."""
    try:
        with closing(http.client.HTTPConnection(address, timeout=5)) as connection:
            connection.request(method, route)
            response = connection.getresponse()
            return response.read() if response.status == http.HTTPStatus.OK else None
    except (OSError, http.client.HTTPException):
        return None


def is_ready(address: str, route: str = "/v2/health/ready") -> bool:
    return get(address, route) is not None


class VersionState(NamedTuple):
    model: str
    version: int
    state: str  # READY, LOADING, UNLOADING or UNAVAILABLE


def version_states(address: str) -> list[VersionState] | None:
    """Every version that Triton has tried to load, from its repository index. None if it does not answer."""
    if (index := get(address, "/v2/repository/index", "POST")) is None:
        return None
    entries = [entry for entry in json.loads(index) if "version" in entry]
    return [VersionState(entry["name"], int(entry["version"]), entry["state"]) for entry in entries]


def is_loading(address: str) -> bool:
    return any(entry.state == "LOADING" for entry in version_states(address) or ())
