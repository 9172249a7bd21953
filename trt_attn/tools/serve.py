"""`serve`: from a checkpoint, a bundle or a repository to a running server."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_attn.errors import InputError, RequirementError
from trt_attn.formats import repository
from trt_attn.formats.bundle import AnyPath, Bundle, is_bundle
from trt_attn.tools.model_cache import cached_repository, slot_of

if TYPE_CHECKING:
    from trt_attn.serving.server import Server

EXTRA_MODULES = ("av", "cachetools", "fastapi", "prometheus_client", "python_multipart", "tritonclient", "uvicorn")


def lacking_for_serving() -> str | None:
    """Which libraries of the `serve` extra are missing, and how to get them. None if none is."""
    missing = [name for name in EXTRA_MODULES if find_spec(name) is None]
    return f"this installation lacks {', '.join(missing)}: pip install 'trt-attn[serve]'" if missing else None


def serve(
    model: AnyPath,
    *,
    host: str = "127.0.0.1",
    http_port: int = 8000,
    grpc_port: int = 8001,
    metrics_port: int = 8002,
    api_port: int | None = None,
    no_auth: bool = False,
    model_name: str | None = None,
    video_folder: AnyPath | None = None,
    video_hours: float = 24,
    video_gib: float = 10,
    pipeline: AnyPath | None = None,
    size: str | int | None = None,
    batch: str | int | None = None,
    frames: str | int | None = None,
    sparsity: float | None = None,
    components: str | Sequence[str] | None = None,
    dtype: str | None = None,
    precision: str | Sequence[str] | None = None,
    deterministic: bool = False,
    lora: AnyPath | Sequence[Any] | None = None,
    variant: str | None = None,
    quantize: str | Sequence[str] | None = None,
    calibration: AnyPath | Sequence[AnyPath] | None = None,
    config: AnyPath | None = None,
) -> "Server":
    """Start tritonserver and the OpenAI API on `model`: a repository, a bundle, a diffusers folder or a Hub id.

    Whichever of `export`, `build` and `deploy` are missing run first, and the result is kept in the cache. `pipeline`,
    `size`, `batch`, `frames` and `sparsity` are as for `deploy`, and the options after them as for `export`.
    `model_name` is a further name that requests may give, and the one in answers. Finished videos are kept under
    `video_folder`, by default in the user's state folder, for `video_hours` and up to `video_gib` in all.

    Port 0 is any free one. `api_port` defaults to 8003, or to any free one if that is taken or `http_port` is 0.
    With TRT_ATTN_API_KEY set, the API asks for that key, and Triton's ports stay on loopback. Without a key, `host`
    must be a loopback address, unless `no_auth` opens every port to all who can reach it.

    Returns the `Server` once its models are ready. Raises `TrtAttnError` if it would be open to a network without
    `no_auth`, a port is taken, a step fails, the deployment does not fit the GPU, or a model does not load.
    """
    if reason := lacking_for_serving():
        raise RequirementError(f"Cannot serve, since {reason}")
    from trt_attn.serving.api.videos.store import Retention
    from trt_attn.serving.server import start

    if model_name is not None and not (model_name.rpartition("/")[2].strip() and model_name.isprintable()):
        raise InputError(f"--model-name is {model_name!r}; use a name, like my-flux.")
    retention = Retention.of_options(video_folder, video_hours, video_gib)
    for_deploy = _given(pipeline=pipeline, size=size, batch=batch, frames=frames, sparsity=sparsity)
    for_export = _given(
        components=components,
        dtype=dtype,
        precision=precision,
        deterministic=deterministic,
        lora=lora,
        variant=variant,
        quantize=quantize,
        calibration=calibration,
        config=config,
    )
    folder = Path(model).expanduser()
    is_repository = bool(repository.versions(folder / repository.TRANSFORMER))
    if is_repository:
        _refuse(for_deploy, f"{folder} is a repository. Give it to trt-attn deploy")
    if is_repository or is_bundle(folder):
        _refuse(for_export, f"{folder} is exported already. Give it to trt-attn export")
        if sparsity is not None:  # Here, since `deploy` would refuse it only after the build.
            Bundle.open(folder).check_sparsity(sparsity)
    elif sparsity is not None:
        from trt_attn.ops.sparse_attention import check_sparsity  # It loads PyTorch, which a server need not.

        check_sparsity(sparsity)
        for_export |= _given(sparse_attention=sparsity > 0)
    deployed = repository.latest(folder) if is_repository else None

    def prepare(held: ExitStack) -> Path:
        return folder if is_repository else held.enter_context(cached_repository(model, for_export, for_deploy))

    ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
    backend = deployed.backend if deployed else "python"
    home_of = Path if is_repository else slot_of
    return start(prepare, home_of, backend, host, ports, api_port, no_auth, model_name, retention)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False and value != []}


def _refuse(options: dict[str, Any], reason: str) -> None:
    if name := next(iter(options), None):
        raise InputError(f"--{name.replace('_', '-')} would change nothing, since {reason}, or leave it out.")
