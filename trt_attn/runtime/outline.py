"""Makes diffusers' `apply_*` functions, such as `apply_first_block_cache`, refuse a bundle.

These functions put hooks on a model's blocks, and most do nothing if they find no blocks. So the bundle shows them the
blocks of the exported model, without weights, and the blocks refuse the hooks.
They also refuse a new processor or layer.
"""

from functools import cache
from typing import Any, NoReturn

from diffusers.hooks import HookRegistry, ModelHook
from torch import nn

from trt_attn.errors import InputError
from trt_attn.families import Family
from trt_attn.families.blocks import block_lists_of
from trt_attn.families.hollow import processor_class

USE_PYTORCH = "Use the PyTorch transformer for that."
ENABLE_CACHE = "Call transformer.enable_cache with a trt_attn.ForecastConfig or a FirstBlockCacheConfig."


class RefusingRegistry(HookRegistry):
    """Refuses hooks, except group offloading's, which have no weights to move."""

    def __init__(self, module: nn.Module, is_called: bool) -> None:
        """With `is_called`, the module really runs, so the user's own hooks are accepted too."""
        super().__init__(module)
        self._is_called = is_called

    def register_hook(self, hook: ModelHook, name: str) -> None:
        package, _, feature = type(hook).__module__.rpartition(".")
        is_users_own = package != "diffusers.hooks"
        if not (feature == "group_offloading" or (is_users_own and self._is_called)):
            advice = ENABLE_CACHE if "cache" in feature or "broadcast" in feature else USE_PYTORCH
            raise InputError(f"A bundle has no PyTorch blocks for {type(hook).__name__} to change. {advice}")
        super().register_hook(hook, name)


def refuse_replacements(layer: Any, traced_processor: str | None = None) -> None:
    """Make a layer that is part of a graph keep its children and its attention processor.

    A processor of the class that was traced is accepted, since some pipelines set theirs as they are built.
    """
    layer._modules = _FixedChildren(layer._modules)
    if hasattr(layer, "processor"):
        layer.__class__ = _with_fixed_processor(layer.__class__, traced_processor)


def _refuse_replacement(name: str) -> NoReturn:
    raise InputError(f"A bundle is a fixed graph, so it cannot honour a change of its layers' {name!r}. {USE_PYTORCH}")


class _FixedChildren(dict[str, nn.Module | None]):
    def __setitem__(self, name: str, child: nn.Module | None) -> None:
        if self.get(name, child) is not child:
            _refuse_replacement(name)
        super().__setitem__(name, child)

    def __delitem__(self, name: str) -> NoReturn:
        _refuse_replacement(name)


@cache
def _with_fixed_processor(kind: Any, traced: str | None) -> type:
    """`set_processor` assigns the attribute, and the pipelines for perturbed attention assign it directly."""

    def set_attribute(layer: nn.Module, name: str, value: Any) -> None:
        is_new = name == "processor" and value is not getattr(layer, name, None)
        if is_new and not (traced and processor_class(value) == traced):
            _refuse_replacement(name)
        kind.__setattr__(layer, name, value)

    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__setattr__": set_attribute})


def block_lists(family: Family) -> dict[str, nn.Module]:
    """The children of the family's model that hold its blocks, by name."""
    model = family.model()
    lists = {name: model.get_submodule(name) for name in (path.partition(".")[0] for path in block_lists_of(model))}
    for blocks in lists.values():
        for module in blocks.modules():
            module._parameters, module._buffers = dict.fromkeys(module._parameters), dict.fromkeys(module._buffers)
            module._diffusers_hook = RefusingRegistry(module, is_called=False)
            refuse_replacements(module)
    return lists
