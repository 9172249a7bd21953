"""What a pipeline's `load_ip_adapter`, `set_ip_adapter_scale` and `unload_ip_adapter` use in its transformer."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import Family, ip_adapter

EXPORT_WITH_IP_ADAPTER = "Export it with: trt-attn export SOURCE -o DIR --ip-adapter FILE"


class IpAdapterMethods:
    """A mixin of `Transformer`. The adapters' weights are in the bundle, so only their scales can change."""

    _family: Family

    def _start_ip_adapters(self) -> None:
        if count := len(self._family.ip_adapters):
            self.encoder_hid_proj: Any = SimpleNamespace(num_ip_adapters=count)
            names = (f"transformer_blocks.{index}.attn.processor" for index in range(self._family.settings.num_layers))
            self.attn_processors = {name: SimpleNamespace(scale=[1.0] * count) for name in names}

    def _load_ip_adapter_weights(self, state_dicts: Any, low_cpu_mem_usage: bool = True) -> None:
        """Reset the scales. Raises TrtAttnError unless `state_dicts` are the bundle's own adapters, in order."""
        state_dict_list = state_dicts if isinstance(state_dicts, Sequence) else [state_dicts]
        if not (exported := [adapter["digest"] for adapter in self._family.ip_adapters]):
            raise InputError(
                f"This bundle has no IP-Adapter, so it cannot honour load_ip_adapter. {EXPORT_WITH_IP_ADAPTER}"
            )
        if [_digest(state_dict, index) for index, state_dict in enumerate(state_dict_list)] != exported:
            raise InputError(
                f"These IP-Adapters are not the {len(exported)} that the bundle was exported with, in that order. "
                + EXPORT_WITH_IP_ADAPTER
            )
        self._start_ip_adapters()

    def set_attn_processor(self, processor: Any) -> None:
        """`unload_ip_adapter` ends with this. A call without image embeddings has the adapters off in any case."""
        if getattr(self, "encoder_hid_proj", self) is not None:
            raise InputError(
                "A bundle is a fixed graph, so it cannot honour set_attn_processor. Use the PyTorch transformer."
            )

    def _scale_ip_adapters(self, feed: dict[str, Tensor]) -> None:
        if ip_adapter.SCALE in feed:
            scales = torch.tensor([processor.scale for processor in self.attn_processors.values()], dtype=torch.float32)
            feed[ip_adapter.SCALE] = feed[ip_adapter.SCALE] * scales


def _digest(parts: Mapping[str, Mapping[str, Tensor]], index: int) -> str:
    keys = {f"{part}.{key}": x for part, tensors in parts.items() for key, x in tensors.items()}
    named = {ip_adapter.name_in_model(key, index) or key: x for key, x in keys.items()}
    return ip_adapter.digest(named, named.__getitem__)
