"""Keeps web pages from using a port that asks for no key.

A browser lets any page send requests to any address, loopback included. A page's POST always has an `Origin`. To read
the answers, a page must point its own site's name at the server (DNS rebinding), and that name is then the `Host`.
"""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from typing import Self

from trt_attn.errors import InputError

HOSTS_VARIABLE = "TRT_ATTN_ALLOWED_HOSTS"
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")  # Nobody can register a name in these.
_NAME = r"[\w.-]+"
_HOST_HEADER = re.compile(rf"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>{_NAME}))(?::\d*)?")


@dataclass(frozen=True)
class PageFilter:
    host_names: frozenset[str]  # public names that are known to be this server's

    @classmethod
    def for_host(cls, host: str) -> Self:
        """Allow `host`, the machine's name and those in TRT_ATTN_ALLOWED_HOSTS. Raises InputError for a bad name."""
        listed = os.environ.get(HOSTS_VARIABLE, "").replace(",", " ").split()
        if bad_names := [name for name in listed if not re.fullmatch(_NAME, name)]:
            raise InputError(f"{HOSTS_VARIABLE} has {bad_names[0]!r}. Give only names, like a.example,b.example.")
        return cls(frozenset(map(_normalize, [host, socket.gethostname(), *listed])))

    def refusal(self, host: str | None, origin: str | None) -> str | None:
        """Why a request with these headers is refused, or None if it may pass."""
        if origin is not None:
            return "The request has an Origin header, as a web page's does. Web pages may not use this port."
        if host and not self._is_ours(host):
            return (
                f"Host is {host[:80]!r}, which may be a web page's. If it is this server, add it to {HOSTS_VARIABLE}."
            )
        return None

    def _is_ours(self, host: str) -> bool:
        if not (match := _HOST_HEADER.fullmatch(host.strip())):
            return False
        name = _normalize(match["ipv6"] or match["name"])
        return _is_address(name) or "." not in name or name.endswith(_PRIVATE_DOMAINS) or name in self.host_names


def _normalize(name: str) -> str:
    return name.lower().removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
