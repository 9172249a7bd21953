"""IP-Adapters' tensors as part of a checkpoint: from their own files, or saved with the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trt_attn.errors import InputError
from trt_attn.families import Family, ip_adapter
from trt_attn.families.naming import ALL_ROWS
from trt_attn.formats.tensor_files import Weight, read_header


def read(files: Sequence[Path], family: Family, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """The files' tensors by their names in the model. The adapters are numbered after any already in `tensors`."""
    if files and not family.takes_ip_adapter:
        raise InputError(f"--ip-adapter is for FLUX.1, but this is a {family.class_name}. Leave it out.")
    weights: dict[str, Weight] = {}
    for index, path in enumerate(files, _count(tensors)):
        if not path.is_file():
            raise InputError(f"The IP-Adapter {path} is not a file. Pass its .safetensors file.")
        file_weights = {}
        for key, stored in read_header(path)[0].items():
            if (name := ip_adapter.name_in_model(key, index)) is None:
                raise InputError(
                    f"{stored} is no part of an IP-Adapter that diffusers loads for FLUX.1. "
                    "Use one in XLabs' form, with a linear image projection."
                )
            file_weights[name] = stored.select(ALL_ROWS)
        if len(file_weights) != (expected := 4 + 4 * family.settings.num_layers):
            raise InputError(
                f"{path} has {len(file_weights)} tensors, expected {expected} for this model's "
                f"{family.settings.num_layers} double blocks. Use an IP-Adapter that was trained for it."
            )
        weights |= file_weights
    return weights


def described(family: Family, tensors: Mapping[str, Weight]) -> list[dict[str, Any]]:
    """The configuration's entry for each IP-Adapter in `tensors`."""
    adapters = []
    for index in range(_count(tensors) if family.takes_ip_adapter else 0):
        name = f"{ip_adapter.PROJECTIONS}.{index}.image_embeds.weight"
        if name not in tensors or len(shape := tensors[name].shape) != 2:
            raise InputError(f"An IP-Adapter has no matrix for {name}. Use one with a linear image projection.")
        digest = ip_adapter.digest(
            (key for key in tensors if ip_adapter.index_of(key) == index),
            lambda key: torch.cat([part.read() for part in tensors[key].parts]),
        )
        tokens = max(1, shape[0] // family.settings.joint_attention_dim)
        adapters.append({"embed_dim": shape[1], "tokens": tokens, "digest": digest})
    return adapters


def _count(tensors: Mapping[str, Weight]) -> int:
    return len({ip_adapter.index_of(name) for name in tensors} - {None})
