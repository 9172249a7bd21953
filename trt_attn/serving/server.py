"""Starts tritonserver and the OpenAI API on a repository, and stops them."""

import logging
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from trt_attn import progress, staging
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats import repository as layout
from trt_attn.serving import KEY_VARIABLE, STOP_SECONDS, binary, network, protocol, spool
from trt_attn.serving.api import Api
from trt_attn.serving.api.videos.store import Retention
from trt_attn.serving.gpu_memory import GpuBudget
from trt_attn.serving.mirror import Mirror
from trt_attn.serving.process import Process
from trt_attn.serving.relay import Relay
from trt_attn.serving.rollout import Release, Rollout
from trt_attn.serving.web_pages import PageFilter

log = logging.getLogger(__name__)

_API_PORT = 8003
_LONGEST_TEMPORARY_PATH = 68  # A Unix socket's whole path has at most 107 bytes.


class Server:
    """A server that is ready. As a context manager, it stops on the way out."""

    def __init__(
        self,
        process: Process,
        api: Api,
        relay: Relay,
        rollout: Rollout,
        addresses: dict[str, str],
        cleanup: ExitStack,
    ) -> None:
        self._process, self._api, self._relay, self._rollout = process, api, relay, rollout
        self._cleanup = cleanup
        self.pid = process.pid  # Triton's
        self.http, self.grpc, self.metrics = addresses["http"], addresses["grpc"], addresses["metrics"]  # HOST:PORT
        self.api = addresses["api"]

    def wait(self) -> None:
        """Block until the server ends.

        Raises `TrtAttnError` if the server ends without `stop`, or a serving model's process dies.
        """
        warned = False
        while not self._process.ended(within=0.5):
            if self._process.has_dead_model():
                if not network.is_loading(self.http):
                    break
                if not warned:
                    log.warning("A new version's process died, perhaps for lack of memory. Restart to load any more.")
                    warned = True
        if self._process.serving:
            self._process.stop(within=0)
            self._stop(within=0, has_crashed=True)
            raise RequirementError(f"tritonserver stopped: {self._process.cause()}. --debug shows its whole log.")

    def stop(self) -> None:
        """Take no more requests, finish those that were accepted, and stop. After 30 s the rest get an error."""
        self._stop(STOP_SECONDS)

    def _stop(self, within: float, has_crashed: bool = False) -> None:
        if not self._process.serving:
            return
        self._process.serving = False
        deadline = time.monotonic() + within
        with self._cleanup:
            self._api.stop(deadline, has_crashed)
            self._rollout.stop()
            self._rollout.finish_images(deadline)
            self._relay.finish()
            self._process.stop(within=deadline - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start(
    prepare: Callable[[ExitStack], Path],
    home_of: Callable[[Path], Path],
    backend: str,
    host: str,
    triton_ports: dict[str, int],
    api_port: int | None,
    no_auth: bool,
    model_name: str | None,
    retention: Retention,
) -> Server:
    """Serve the repository that `prepare` returns, which is for Triton's `backend`. `trt_attn.serve` has the rest.

    `prepare` may take an hour, so every other check comes first, and the API is live meanwhile. It may hold things
    until the server stops, on the stack that it is given. `triton_ports` are by `http`, `grpc` and `metrics`.
    `home_of` gives the folder by which a repository's video jobs are found again.
    """
    public = network.resolve(host)
    key = _api_key()
    pages = PageFilter.for_host(host)
    if not (public.is_loopback or key or no_auth):
        raise InputError(
            f"Anyone who can reach {public} could use this server. "
            f"Set {KEY_VARIABLE} to the key that clients must send, or pass --no-auth to allow that."
        )
    private = network.loopback_like(public) if key and not public.is_loopback else public

    with ExitStack() as cleanup:
        listeners = _take_ports(public, api_port, private, triton_ports, cleanup)
        ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        addresses = {name: network.reachable(public if name == "api" else private, ports[name]) for name in ports}
        scratch = cleanup.enter_context(_scratch_folder())
        tritonserver = binary.locate(backend, scratch)
        api = Api(listeners["api"], addresses, key, pages, scratch, model_name, retention)
        cleanup.callback(api.stop, deadline=0)
        folder = prepare(cleanup)
        api.open_videos(home_of(folder))
        release = Release.read(folder.resolve())
        deployment = release.deployment
        budget = GpuBudget.for_serving(deployment)
        release = release.within(budget)
        mirror = Mirror(folder, scratch)
        mirror.link_others()
        for model in layout.MODELS:
            release.show(mirror, model)
        flags = layout.server_flags(folder, ".")
        unix_sockets = {name: scratch / name for name in ("http", "metrics")}
        flags += [f"--{name}-address=unix:{path}" for name, path in unix_sockets.items()]
        flags += [
            f"--grpc-address={network.bracketed(str(private))}",
            *(f"--{name}-port={ports[name]}" for name in triton_ports),
        ]
        relay = Relay({path: listeners[name] for name, path in unix_sockets.items()}, pages)
        cleanup.callback(relay.stop)
        environment = {name: value for name, value in tritonserver.environment.items() if name != KEY_VARIABLE}
        environment |= budget.environment() | {spool.FOLDER_VARIABLE: str(scratch / spool.FOLDER)}
        cleanup.enter_context(network.reserve(listeners["grpc"]))  # Triton listens there. No browser can speak gRPC.
        process = Process(replace(tritonserver, environment=environment), flags, mirror.folder)
        cleanup.callback(process.stop, within=0)
        with progress.task("Loading the models"):
            switch_api = api.prepare(release)
            while not network.is_ready(addresses["http"]):
                if process.ended(within=0.1) or process.has_dead_model():
                    cleanup.close()
                    raise RequirementError(f"tritonserver did not start: {process.cause()} (--debug shows its log)")
        switch_api()
        process.start_serving()
        rollout = Rollout(release, mirror, process, addresses["http"], api.prepare, budget)
        cleanup.callback(rollout.stop)
        log.info("Ready with version %d.", release.version)
        log.info(
            "OpenAI API on %(api)s; Triton's HTTP on %(http)s, gRPC on %(grpc)s, metrics on %(metrics)s.", addresses
        )
        if command := api.example(addresses["api"], KEY_VARIABLE if key else None):
            log.info("To save %s:\n\n%s\n", "a video" if deployment.makes_video else "an image", command)
        else:
            program = protocol.example(deployment, addresses["grpc"])
            log.info("To send a request:\n\n%s - <<'END'\n%sEND\n", shlex.quote(sys.executable), program)
        return Server(process, api, relay, rollout, addresses, cleanup.pop_all())


def _api_key() -> str | None:
    """The API key, or None if unset. An empty key is an error, so that a missing secret does not open the server."""
    key = os.environ.get(KEY_VARIABLE)
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} is {'not printable ASCII' if key else 'empty'}. Set a key, or unset it.")
    return key


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A private folder whose path suits Unix sockets and the Python backend, which hands it to a shell unquoted.

    It holds clients' prompts and images, so the next server removes a killed one's. Its lock also keeps systemd away.
    """
    parent = tempfile.gettempdir()
    is_usable = shlex.quote(parent) == parent and len(parent) <= _LONGEST_TEMPORARY_PATH
    with staging.scratch_folder(Path(parent if is_usable else "/tmp")) as folder:
        folder.chmod(0o700)
        yield folder


def _take_ports(
    public: network.Address, api_port: int | None, private: network.Address, wanted: dict[str, int], held: ExitStack
) -> dict[str, socket.socket]:
    """A listener for the API and for each of Triton's ports. Triton would check its own only after loading."""
    listeners = {
        name: held.enter_context(network.listen(name, private, port))
        for name, port in sorted(wanted.items(), key=lambda item: not item[1])
    }
    try:
        default_port = 0 if wanted["http"] == 0 else _API_PORT
        api = network.listen("api", public, default_port if api_port is None else api_port)
    except RequirementError:
        if api_port is not None:
            raise
        # Commands from before there was an API may run several servers on a machine.
        log.warning("Port %d is taken, so the API gets another. --api-port chooses it.", _API_PORT)
        api = network.listen("api", public, 0)
    return listeners | {"api": held.enter_context(api)}
