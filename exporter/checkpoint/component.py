"""The checkpoint of a text encoder or a VAE, under the names that its library gives the tensors as it loads them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint, quantized, read_headers, sources
from trt_attn.families.naming import ALL_ROWS
from trt_attn.formats.tensor_files import Stored


def open_component(folder: Path, variant: str | None, model: Any, config: dict[str, Any]) -> Checkpoint:
    """The checkpoint has each floating-point tensor of `model.state_dict()`. Raises InputError if the files lack one.

    As in `from_pretrained`, tensors of layers that the model lacks, such as T5's decoder, are ignored.
    """
    located = sources.component(folder, variant)
    stored, metadata = read_headers(located.files)
    quantized.refuse_other_layouts(stored)
    stored = _renamed(model, quantized.with_scales(stored, metadata, None, "quantization_config" in config))
    state = model.state_dict(keep_vars=True)
    layers = {name.removesuffix(".weight") for name in state}
    if unknown := [x for name, x in stored.items() if name not in state and name.rpartition(".")[0] in layers]:
        raise InputError(f"{unknown[0]} changes a layer in a way that cannot be read. Use the 16-bit weights.")

    state = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
    tied = defaultdict[int, list[Stored]](list)  # A file has tied weights only once.
    for name, tensor in state.items():
        tied[id(tensor)] += [stored[name]] if name in stored else []
    found = {name: stored.get(name) or tied[id(x)][0] for name, x in state.items() if tied[id(x)]}
    tensors = {name: tensor.select(ALL_ROWS) for name, tensor in found.items()}
    checkpoint = Checkpoint(folder, config, tensors, located.variant, [], {}, [], {}, {}, [])
    checkpoint.check_against({name: tensor.shape for name, tensor in state.items()})
    return checkpoint


def _renamed(model: Any, stored: dict[str, Stored]) -> dict[str, Stored]:
    if not hasattr(model, "config_class"):
        return model._fix_state_dict_keys_on_load(stored)  # Older VAEs have other names for their attention's layers.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    state = model.state_dict()
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def new_name(name: str) -> str:
        renamed, _ = rename_source_key(name, renamings, [], model.base_model_prefix, state)
        return name if name in state and renamed not in state else renamed

    return {new_name(name): tensor for name, tensor in stored.items()}
