"""Finds a model's blocks: the layers that it stacks in lists."""

from torch import nn

_LINEARS_IN_A_BLOCK = 3  # or more. An embedder's MLP has two.


def find_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Each block by its path. A block is an item of a ModuleList that holds attention, or several linear layers."""
    blocks: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if isinstance(model, nn.ModuleList) and _is_block(child):
            blocks[prefix + name] = child
        elif not _is_attention(child):
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks


def block_lists_of(model: nn.Module) -> list[str]:
    """The path of each list that holds blocks."""
    return list(dict.fromkeys(path.rpartition(".")[0] for path in find_blocks(model)))


def _is_block(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or _is_attention(module):
        return False
    parts = list(module.modules())
    return any(map(_is_attention, parts)) or sum(isinstance(part, nn.Linear) for part in parts) >= _LINEARS_IN_A_BLOCK


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")
