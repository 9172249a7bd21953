"""The server's addresses and ports."""

import errno
import http.client
import ipaddress
import socket
from contextlib import ExitStack, closing

from trt_attn.errors import InputError, RequirementError


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def free_ports(
    host: str, wanted: dict[str, int]
) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, dict[str, int]]:
    """The host's address, and a free port for each one wanted. Triton would check only after loading every model."""
    try:
        family, *_, (address, *_) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot resolve --host {host!r}; use an address of this machine, like 127.0.0.1.") from error
    ports = {}
    with ExitStack() as held:
        for name, port in sorted(wanted.items(), key=lambda item: not item[1]):
            if not 0 <= port <= 65535:
                raise InputError(f"--{name}-port is {port}; use 1 to 65535, or 0 for any free port.")
            try:
                ports[name] = held.enter_context(socket.create_server((address, port), family=family)).getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise RequirementError(f"Port {port} on {host} is taken. Choose another --{name}-port.") from error
                raise InputError(
                    f"Cannot listen on {host}:{port} ({error}). Check --host and --{name}-port."
                ) from error
    return ipaddress.ip_address(address), ports


def is_ready(host: str, port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == http.HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False
