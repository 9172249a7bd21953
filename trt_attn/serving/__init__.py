"""Runs a model repository on Triton Inference Server. The models for its Python backend are in this package too."""

import logging
import shlex
import sys
import tempfile
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

from trt_attn import progress
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats import repository as layout
from trt_attn.serving import binary, protocol
from trt_attn.serving.network import bracketed, free_ports, is_ready
from trt_attn.serving.process import Process

log = logging.getLogger(__name__)


class Server:
    """A server that is ready. As a context manager, it stops on the way out."""

    def __init__(self, process: Process, addresses: dict[str, str], cleanup: ExitStack) -> None:
        self._process, self._cleanup = process, cleanup
        self.pid = process.pid
        self.http, self.grpc, self.metrics = addresses["http"], addresses["grpc"], addresses["metrics"]  # HOST:PORT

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
            self._process.stop(gracefully=False)
            self.stop()
            raise RequirementError(f"tritonserver stopped: {self._process.cause()}. --debug shows its whole log.")

    def stop(self) -> None:
        """Stop the server and its children. Running `transformer` requests finish; unfinished images get an error."""
        self._process.serving = False
        self._cleanup.close()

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
) -> Server:
    """Start tritonserver on a repository from `deploy`, listening on `host`. Port 0 is any free one.

    Returns the `Server` once its models are ready. Raises `TrtAttnError` if a port is taken or a model does not load.
    """
    folder = Path(repository).expanduser()
    if (deployment := layout.latest(folder)) is None:
        found = f"has no version of {layout.TRANSFORMER}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {found}, so it is not a repository. Make one: trt-attn deploy DIR -o REPO")
    bound, ports = free_ports(host, {"http": http_port, "grpc": grpc_port, "metrics": metrics_port})
    if not bound.is_loopback:
        log.warning("Triton has no authentication, and anyone who can reach %s can use it.", bound)
    reachable = ("::1" if bound.version == 6 else "127.0.0.1") if bound.is_unspecified else str(bound)
    addresses = {name: f"{bracketed(reachable)}:{port}" for name, port in ports.items()}
    # The Python backend hands this path and the scratch folder's to a shell, unquoted. So the server starts inside it.
    flags = layout.server_flags(folder, ".")
    shell_safe = shlex.quote(temporary := tempfile.gettempdir()) == temporary
    for name, port in ports.items():
        flags += [f"--{name}-address={bracketed(str(bound)) if name == 'grpc' else bound}", f"--{name}-port={port}"]

    with ExitStack() as cleanup:
        scratch = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-attn-", dir=None if shell_safe else "/tmp"))
        )
        process, ready = Process(binary.locate(deployment.backend, scratch), flags, folder), False
        cleanup.callback(lambda: process.stop(gracefully=ready))
        with progress.task("Loading the models"):
            while not is_ready(reachable, ports["http"]):
                if process.ended(within=0.1) or process.has_dead_model():
                    cleanup.close()
                    raise RequirementError(f"tritonserver did not start: {process.cause()} (--debug shows its log)")
        process.serving = ready = True
        log.info("Ready: HTTP on %(http)s, gRPC on %(grpc)s, metrics on %(metrics)s.", addresses)
        program = protocol.example(deployment, bool(layout.versions(folder / layout.TEXT_TO_IMAGE)), addresses["grpc"])
        log.info("To send a request:\n\n%s - <<'END'\n%sEND\n", shlex.quote(sys.executable), program)
        return Server(process, addresses, cleanup.pop_all())
