"""A Triton model's config.pbtxt, read and written through Triton's own schema."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from trt_attn.errors import InputError, import_extra
from trt_attn.formats.schema import TensorSpec

ModelConfig = Any  # tritonclient's class, which is slow to import


def new(**fields: Any) -> ModelConfig:
    return import_extra("tritonclient.grpc.model_config_pb2", "'trt-attn[serve]'").ModelConfig(**fields)


def read(file: Path) -> ModelConfig:
    """Parse a config.pbtxt. Raises InputError if it is missing or damaged.

    Users edit these files, and an editor may add a byte order mark or save UTF-16.
    """
    try:
        content = file.read_bytes()
        return text_format.Parse(content.decode(json.detect_encoding(content)), new())
    except (FileNotFoundError, ValueError, text_format.ParseError) as error:
        raise InputError(
            f"{file} is missing or damaged ({error}). Correct it, or run trt-attn rollback with --to VERSION."
        ) from error


def as_text(config: ModelConfig) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def tensor(spec: TensorSpec, first_axis: int = 0) -> dict[str, Any]:
    """The fields of an input or an output."""
    dims = [-1 if isinstance(size, str) else size for size in spec.shape[first_axis:]]
    data_type = f"TYPE_{spec.dtype.upper()}"
    if dims:
        return {"data_type": data_type, "dims": dims}
    return {"data_type": data_type, "dims": [1], "reshape": {"shape": []}}  # Triton allows no empty `dims`.


def copied(config: ModelConfig) -> ModelConfig:
    copy = new()
    copy.CopyFrom(config)
    return copy


def pinned(config: ModelConfig, versions: Iterable[int]) -> ModelConfig:
    """A copy of `config` that makes Triton load only `versions`."""
    copy = copied(config)
    copy.ClearField("version_policy")
    copy.version_policy.specific.versions.extend(sorted(versions))
    return copy


def differences(first: ModelConfig, second: ModelConfig) -> list[str]:
    """The top-level fields in which two configurations differ, apart from the choice of versions."""
    names = (field.name for field in first.DESCRIPTOR.fields if field.name != "version_policy")
    return [name for name in names if _only(first, name) != _only(second, name)]


def with_fields(config: ModelConfig, source: ModelConfig, names: Iterable[str]) -> ModelConfig:
    """A copy of `config` whose top-level fields `names` come from `source`."""
    copy = copied(config)
    for name in names:
        copy.ClearField(name)
        copy.MergeFrom(_only(source, name))
    return copy


def _only(config: ModelConfig, name: str) -> ModelConfig:
    copy = copied(config)
    for field, _ in config.ListFields():
        if field.name != name:
            copy.ClearField(field.name)
    return copy


def bound_queue(config: ModelConfig, most: int) -> None:
    """Let at most `most` requests wait.

    This turns on the dynamic batcher, which alone has a bounded queue. Without a `max_batch_size` it joins no requests.
    """
    config.dynamic_batching.default_queue_policy.max_queue_size = most
    if config.backend == "python":  # On a GPU backend this would also lower the priority of the model's CUDA stream.
        # The batcher sleeps for 0.5 s if it wakes before the instance that woke it is free. This makes that rarer.
        config.optimization.priority = config.optimization.PRIORITY_MIN
