"""Builds a model of diffusers or transformers from its configuration, without memory for its weights."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trt_attn.errors import InputError


def model_class(class_name: str, config: Mapping[str, Any]) -> Any:
    """The class of that name in the library that wrote `config`. Raises InputError if it has no such model."""
    import diffusers
    import transformers

    library = transformers if "model_type" in config and "_class_name" not in config else diffusers
    kind = getattr(library, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"{library.__name__} {library.__version__} has no model {class_name}.")
    return kind


def weightless_model(class_name: str, config: Mapping[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """The unmodified model, in the dtypes that `from_pretrained` gives it, with its parameters on the meta device.

    Its buffers are real. Those in its `state_dict` have their initial values, not a checkpoint's.
    """
    kind = model_class(class_name, config)
    with meta_parameters():
        if hasattr(kind, "config_class"):
            model = kind._from_config(kind.config_class.from_dict(dict(config)), dtype=dtype)
            install_output_hooks(model)
            kept = {*(model._keep_in_fp32_modules_strict or ())}
            kept |= {*(model._keep_in_fp32_modules or ())} if dtype == torch.float16 else set()
        else:
            model = kind(**{key: config[key] for key in inspect.signature(kind).parameters if key in config})
            kept = {*(kind._keep_in_fp32_modules or ())}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            is_kept = kept & {*name.split(".")}
            tensor.data = tensor.data.to(torch.promote_types(dtype, torch.float32) if is_kept else dtype)
    return model.eval()


def install_output_hooks(model: nn.Module) -> None:
    """Install the hooks that collect a transformers model's hidden states, which it would do on their first use.

    A trace must not be that use: it keeps the hooks but not the mark that they are there, so they would be doubled.
    """
    if any(hasattr(module, "_can_record_outputs") for module in model.modules()):
        from transformers.utils import output_capturing

        install = output_capturing.install_all_output_capturing_hooks

        def install_once(part: nn.Module, prefix: str | None = None) -> None:
            if not getattr(part, "_output_capturing_hooks_installed", False):
                install(part, prefix)

        # transformers installs the hooks of an inner model again, even if a call has already done so.
        with mock.patch.object(output_capturing, "install_all_output_capturing_hooks", install_once):
            for module in model.modules():
                if getattr(module, "_can_record_outputs", None):
                    install_once(module)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Put new parameters on the meta device. Unlike a device context, this leaves a model's own tables real."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        # A parameter that is tied to another must stay the same object.
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        torch.random.fork_rng(devices=[]),
        register_module_parameter_registration_hook(to_meta),
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # diffusers warns of its own imports.
    ):
        yield
