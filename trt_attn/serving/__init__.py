"""Runs a model repository on Triton Inference Server, behind the OpenAI images API.

The models for Triton's Python backend are in this package too.
"""

import logging
import os
import shlex
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trt_attn import progress, staging
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats import repository as layout
from trt_attn.serving import binary, network, protocol
from trt_attn.serving.mirror import Mirror
from trt_attn.serving.process import STOP_SECONDS, Process
from trt_attn.serving.rollout import Release, Rollout

if TYPE_CHECKING:
    from trt_attn.serving.api import Api

log = logging.getLogger(__name__)

KEY_VARIABLE = "TRT_ATTN_API_KEY"
_API_PORT = 8003


class Server:
    """A server that is ready. As a context manager, it stops on the way out."""

    def __init__(
        self, process: Process, api: "Api", rollout: Rollout, addresses: dict[str, str], cleanup: ExitStack
    ) -> None:
        self._process, self._api, self._rollout, self._cleanup = process, api, rollout, cleanup
        self.pid = process.pid  # Triton's
        self.http, self.grpc, self.metrics = addresses["http"], addresses["grpc"], addresses["metrics"]  # HOST:PORT
        self.api = addresses["api"]

    def wait(self) -> None:
        """Block while it serves. Raises `TrtAttnError` if it ends without `stop`, or a serving model's process dies."""
        warned = False
        while not self._process.ended(within=0.5):
            if self._process.has_dead_model():
                if not self._process.loading:
                    break
                if not warned:
                    log.warning("A new version's process died, perhaps for lack of memory. Restart to load any more.")
                    warned = True
        if self._process.serving:
            self._process.stop(within=0)
            self._stop(within=0)
            raise RequirementError(f"tritonserver stopped: {self._process.cause()}. --debug shows its whole log.")

    def stop(self) -> None:
        """Take no more requests, finish those that were accepted, and stop. After 30 s the rest get an error."""
        self._stop(STOP_SECONDS)

    def _stop(self, within: float) -> None:
        if not self._process.serving:
            return
        self._process.serving, deadline = False, time.monotonic() + within
        with self._cleanup:
            self._api.stop(deadline)
            self._rollout.stop()
            self._rollout.finish_images(deadline)
            self._process.stop(within=deadline - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    repository: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int = 8001,
    metrics_port: int = 8002,
    api_port: int | None = None,
) -> Server:
    """Start tritonserver and the OpenAI images API on a repository from `deploy`, listening on `host`.

    Port 0 is any free one. `api_port` defaults to 8003, or to any free one if that is taken or `http_port` is 0.
    With TRT_ATTN_API_KEY set, the API asks for that key, and Triton's ports stay on loopback.

    Returns the `Server` once its models are ready. Raises `TrtAttnError` if a port is taken or a model does not load.
    """
    from trt_attn.serving.api import Api  # Triton's models import this package too, and need no web server.

    folder = Path(repository).expanduser()
    layout.stored_versions(folder)
    release, key = Release.read(folder.resolve()), _api_key()
    deployment = layout.Deployment.read(release.path(layout.TRANSFORMER))
    public = network.resolve(host)
    private = network.loopback_like(public) if key and not public.is_loopback else public
    if not private.is_loopback:
        log.warning("Anyone who can reach %s can use this server. To ask for a key, set %s.", public, KEY_VARIABLE)

    with ExitStack() as cleanup:
        wanted = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        listener, ports = _take_ports(public, api_port, private, wanted)
        cleanup.enter_context(listener)
        addresses = {name: network.reachable(private, port) for name, port in ports.items()}
        addresses["api"] = network.reachable(public, listener.getsockname()[1])
        # The Python backend hands this path to a shell, unquoted.
        shell_safe = shlex.quote(temporary := tempfile.gettempdir()) == temporary
        scratch = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-attn-", dir=None if shell_safe else "/tmp"))
        )
        cleanup.enter_context(staging.locked(scratch))  # systemd clears old files from /tmp, unless they are locked.
        (mirror := Mirror(folder, scratch)).link_others()
        for model in layout.MODELS:
            release.show(mirror, model)
        flags = layout.server_flags(folder, ".")
        for name, port in ports.items():
            address = network.bracketed(str(private)) if name == "grpc" else private
            flags += [f"--{name}-address={address}", f"--{name}-port={port}"]
        found = binary.locate(deployment.backend, scratch)
        environment = {name: value for name, value in found.environment.items() if name != KEY_VARIABLE}
        process = Process(replace(found, environment=environment), flags, mirror.folder)
        cleanup.callback(process.stop, within=0)
        api = Api(listener, addresses, key, scratch)
        cleanup.callback(api.stop, deadline=0)
        with progress.task("Loading the models"):
            switch_api = api.prepare(release)
            while not network.is_ready(addresses["http"]):
                if process.ended(within=0.1) or process.has_dead_model():
                    cleanup.close()
                    raise RequirementError(f"tritonserver did not start: {process.cause()} (--debug shows its log)")
        switch_api()
        process.serving = True
        rollout = Rollout(release, mirror, process, addresses["http"], api.prepare)
        cleanup.callback(rollout.stop)
        log.info("Ready with version %d.", release.version)
        log.info(
            "OpenAI API on %(api)s; Triton's HTTP on %(http)s, gRPC on %(grpc)s, metrics on %(metrics)s.", addresses
        )
        if command := api.example(addresses["api"], KEY_VARIABLE if key else None):
            log.info("To save an image:\n\n%s\n", command)
        else:
            program = protocol.example(deployment, addresses["grpc"])
            log.info("To send a request:\n\n%s - <<'END'\n%sEND\n", shlex.quote(sys.executable), program)
        return Server(process, api, rollout, addresses, cleanup.pop_all())


def _api_key() -> str | None:
    """An empty one is an error, so that a secret which failed to arrive does not open the server."""
    if (key := os.environ.get(KEY_VARIABLE)) is None:
        return None
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} is {'not printable ASCII' if key else 'empty'}. Set a key, or unset it.")
    return key


def _take_ports(
    public: network.Address, api_port: int | None, private: network.Address, wanted: dict[str, int]
) -> tuple[socket.socket, dict[str, int]]:
    """The API's socket, and a free port for each of Triton's, which would check only after loading every model."""
    with ExitStack() as held:
        ports = {
            name: held.enter_context(network.listen(name, private, port)).getsockname()[1]
            for name, port in sorted(wanted.items(), key=lambda item: not item[1])
        }
        if api_port is not None or wanted["http"] == 0:
            return network.listen("api", public, api_port or 0), ports
        try:
            return network.listen("api", public, _API_PORT), ports
        except RequirementError:  # Commands from before there was an API may run several servers on a machine.
            log.warning("Port %d is taken, so the API gets another. --api-port chooses it.", _API_PORT)
            return network.listen("api", public, 0), ports
