"""A model's configuration: read from its folder or inferred from a single file, then overridden by `--config`."""

import difflib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import nvfp4_layout
from trt_attn.families import FAMILIES, FixedInputFamily
from trt_attn.families.base import HEAD_DIM, Family, Shapes, default_config
from trt_attn.families.qwen_image import UNDECIDED
from trt_attn.formats.bundle import AnyPath
from trt_attn.formats.tensor_files import parse_json, read_json

log = logging.getLogger(__name__)

Config = dict[str, Any]

_CLASS, _FILE = "_class_name", "config.json"
_ROPE_AXES = "axes_dim"  # in the name of each class's setting for them
_NULLABLE = ("out_channels", "qk_norm")  # in diffusers, whatever their default


def read_given(named: AnyPath) -> Config:
    """Read the settings that `--config` names. As in diffusers, a model's or a pipeline's folder means its config."""
    advice = f"Pass the model's {_FILE}, or a file that holds settings like {_as_json('zero_cond_t', True)}."
    if not isinstance(named, str | os.PathLike):
        raise InputError(f"config is a {type(named).__name__}, expected the path of a JSON file. {advice}")
    path = Path(named).expanduser()
    if not (file := next(filter(os.path.isfile, (path, *_configs_in(path))), None)):
        raise InputError(f"--config {path} is not a file. {advice}")
    return _without_notes(read_json(file, advice))


def _without_notes(config: Config) -> Config:
    """diffusers notes where a model was loaded from, as `_name_or_path`, which a bundle should not pass on."""
    return {key: value for key, value in config.items() if key[:1] != "_" or key in (_CLASS, "_diffusers_version")}


def of_folder(folder: Path, own: Config, given: Config) -> Config:
    """The folder's configuration, `own`, checked and then overridden by `given`, the settings from `--config`."""
    name = own[_CLASS]
    for key in own:
        if not (_is_metadata(key) or key in default_config(name) or _is_a_siblings(key)):
            log.warning(
                "%s has %s, which is no setting of the installed diffusers' %s, so it is ignored here as it is there. "
                "If the model needs it, upgrade diffusers and trt-attn.",
                *(folder / _FILE, key, name),
            )
    own.pop("quantization_config", None)  # diffusers would take it for the loaded model's.
    for key, default in default_config(name).items():
        if key in own and key not in given and not isinstance(default, bool):  # diffusers takes any value as a bool.
            _check_kind(str(folder / _FILE), key, own[key], default, name)
    return _without_notes(own) | _checked(given, name)


def of_single_file(
    path: Path,
    family: type[Family],
    shapes: Shapes,
    markers: Config,
    metadata: Mapping[str, str],
    given: Config,
) -> Config:
    """Infer a single file's configuration, and override it with `given`, the settings from `--config`.

    `markers` are the settings that the file's marker tensors stand for, and `metadata` comes from its header.
    Raises InputError if the file's shapes, name or header, or a config.json beside it, contradict a default that would
    be used. A setting with no evidence either way is listed under UNDECIDED, and the calls that need it are refused.
    """
    given = _checked(given, family.class_name)
    defaults, header = default_config(family.class_name), _header(path, metadata)
    stated = _checked(family.header_config(header), family.class_name, f"The header of {path}")
    inferred = _inferred(path, family, shapes) | stated | markers
    blocks = " + ".join(map(str, _depths(inferred).values()))
    log.info("Read %s as a %s with %s blocks.", path.name, family.class_name, blocks)
    lacks_axes = any(_ROPE_AXES in key and key not in given for key in defaults)
    if lacks_axes and inferred.get("attention_head_dim", HEAD_DIM) != HEAD_DIM:
        raise InputError(
            f"{path}: its heads are {inferred['attention_head_dim']} wide, and RoPE's axes are known only for "
            f"{HEAD_DIM}. Pass its {_FILE} with --config."
        )
    usual = {key: value for key, value in family.usual_config(shapes).items() if key not in inferred | given}
    if unknown := [key for key, value in usual.items() if value is None]:
        raise InputError(
            f"The shapes in {path.name} cannot show {unknown[0]}, in which models of its class differ. "
            f"Pass the model's {_FILE} with --config, or its pipeline with --pipeline."
        )
    assumed = {key: value for key, value in (defaults | usual).items() if key not in inferred | given}
    for origin, nearby in _nearby_configs(path, {} if stated else header):
        for key, value in _of_this_model(nearby, family.class_name, inferred).items():
            if key in assumed and _plain(value) != _plain(assumed[key]):
                raise InputError(
                    f"{origin} has {key}={json.dumps(value)}, which the shapes in {path.name} cannot show. "
                    f"If it is that file's, pass it with --config; if not, pass one with {_as_json(key, assumed[key])}."
                )
    if denied := [key for key in markers if given.get(key) is False]:
        raise InputError(
            f"{path.name} has ComfyUI's marker for {denied[0]}, but --config sets that to false, so it describes "
            f"another model. Leave out --config, or take {denied[0]} out of it."
        )
    undecided = [
        model_variant
        for model_variant in family.model_variants
        if model_variant.key in assumed and model_variant.fits(inferred)
    ]
    for model_variant in undecided:
        if (named := model_variant.is_named_in(path.name)) or model_variant.needs:
            raise InputError(
                f"{path.name} is {'named' if named else 'shaped'} like {model_variant.name}, but nothing in it shows "
                f"{model_variant.key}. If it is that model, pass --config with a file that holds "
                f"{_as_json(model_variant.key, True)}; if it is {model_variant.usual}, make that false."
            )
        log.info(
            "%s does not show %s, so reference images will be refused unless --config gives it.",
            path.name,
            model_variant.key,
        )
    config = {_CLASS: family.class_name} | usual | inferred | given
    return config | {UNDECIDED: [model_variant.key for model_variant in undecided]} if undecided else config


def borrowed(
    path: Path, family: type[Family], shapes: Shapes, metadata: Mapping[str, str], pipelines: Config
) -> Config:
    """The settings that a single file cannot show, and in which `pipelines`, its pipeline's own model's, is unusual."""
    shown = _inferred(path, family, shapes) | family.header_config(_header(path, metadata))
    assumed = default_config(family.class_name) | family.usual_config(shapes)
    settings = _of_this_model(pipelines, family.class_name, shown)
    return {
        key: x for key, x in settings.items() if key in assumed.keys() - shown and _plain(x) != _plain(assumed[key])
    }


def _inferred(path: Path, family: type[Family], shapes: Shapes) -> Config:
    try:
        config = family.infer_config(shapes)
    except KeyError as error:
        raise InputError(f"{path} has no tensor for {error.args[0]}. Pass a whole {family.class_name}.") from error
    except (ValueError, IndexError) as error:
        raise InputError(f"Cannot infer a {family.class_name} from the shapes in {path}. {error}") from error
    depths = _depths(config)
    if not all(depths.values()):
        raise InputError(f"{path} has no blocks for {min(depths, key=depths.__getitem__)}. Pass a whole checkpoint.")
    return config


def _depths(config: Config) -> dict[str, int]:
    return {key: value for key, value in config.items() if key in ("num_layers", "n_layers", "num_single_layers")}


def _configs_in(folder: Path) -> tuple[Path, Path]:
    """The path of the model's configuration if `folder` is a pipeline's, and its path if `folder` is the model's."""
    return folder / "transformer" / _FILE, folder / _FILE


def _header(path: Path, metadata: Mapping[str, str]) -> Config:
    """The configuration in the file's header, where ComfyUI reads it, if it has a readable one."""
    with suppress(InputError):
        header = parse_json(metadata.get("config", "{}"), path)
        if isinstance(config := header.get("transformer", header), dict):
            return config
    return {}


def _nearby_configs(path: Path, header: Config) -> Iterator[tuple[str, Config]]:
    """Yield the origin and content of each readable configuration that may belong to the single file."""
    for file in _configs_in(path.parent):
        with suppress(InputError, OSError):
            yield str(file), read_json(file)
    yield f"The header of {path}", header


def _of_this_model(config: Config, name: str, shown: Config) -> Config:
    """The settings in `config`, or none if `config` describes a model of another class or size."""
    # A null is diffusers' default, and an equal number of channels is what that default means.
    settings = {key: value for key, value in config.items() if value is not None}
    sizes = (key for key in shown if key in settings and not isinstance(shown[key], bool))
    if settings.get(_CLASS, name) == name and all(_plain(settings[key]) == _plain(shown[key]) for key in sizes):
        return {key: value for key, value in settings.items() if key != "out_channels"}
    return {}


def _checked(given: Config, name: str, origin: str = "--config") -> Config:
    if given.get(_CLASS, name) != name:
        raise InputError(f"--config describes {given[_CLASS]}, but the checkpoint is a {name}. Pass its own {_FILE}.")
    defaults = default_config(name)
    for key, value in given.items():
        is_about_the_file = _is_metadata(key) or key == nvfp4_layout.SETTING
        if key not in defaults and not (is_about_the_file or (_CLASS in given and _is_a_siblings(key))):
            close = difflib.get_close_matches(key, [*defaults, nvfp4_layout.SETTING], 1)
            advice = f"Did you mean {close[0]}?" if close else f"Its settings are: {', '.join(defaults)}."
            raise InputError(f"--config has {key}, which is no setting of {name}. {advice}")
        if key in defaults:
            _check_kind(origin, key, value, defaults[key], name)
    return {key: value for key, value in given.items() if key in defaults}


def _check_kind(origin: str, key: str, value: Any, default: Any, class_name: str) -> None:
    """Check a setting's type against its default's. diffusers does not, so a wrong one would fail only in the trace."""
    is_quoted = isinstance(default, int | float) and isinstance(value, str)
    if not (is_quoted or issubclass(FAMILIES.get(class_name, Family), FixedInputFamily)):
        return  # Many other classes take several types for a setting, such as a number, a pair or null.
    if isinstance(default, bool):
        fits, expected = isinstance(value, bool), "true or false, without quotes"
    elif isinstance(default, tuple | list):
        fits = isinstance(value, tuple | list) and all(type(item) is int and item >= 0 for item in value)
        expected = f"a list of whole numbers, like {json.dumps(default)}"
    elif isinstance(default, str):
        fits, expected = isinstance(value, str), f"text, like {json.dumps(default)}"
    else:
        fits, expected = type(value) in (int, float) and 0 <= value < math.inf, "a number from 0, without quotes"
    if not fits and not (value is None and (default is None or key in _NULLABLE)):
        raise InputError(f"{origin} has {key}={json.dumps(value)}, expected {expected}.")


def _is_metadata(key: str) -> bool:
    return key.startswith("_") or key == "quantization_config"


def _is_a_siblings(key: str) -> bool:
    """A class that began as a copy of another may have been saved with a setting that it has since dropped."""
    return any(key in default_config(name) for name in FAMILIES)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _as_json(key: str, value: Any) -> str:
    return json.dumps({key: value})
