"""What the shapes of a checkpoint's tensors show of its configuration, in ways that several families share."""

from typing import Any

from trt_attn.families.base import Shapes


def depth(shapes: Shapes, name: str) -> int:
    indices = (key.removeprefix(f"{name}.").partition(".")[0] for key in shapes if key.startswith(f"{name}."))
    return 1 + max((int(index) for index in indices if index.isdecimal()), default=-1)


def blocks_with(shapes: Shapes, name: str, tensor: str) -> list[int]:
    """The index of each block in the list `name` that has that tensor."""
    indices = (key.removeprefix(f"{name}.").removesuffix(f".{tensor}") for key in shapes)
    return sorted(int(index) for index in indices if index.isdecimal())


def heads(shapes: Shapes, attention: str) -> dict[str, Any]:
    """The heads of the attention module at that path, which must normalise each one."""
    head_dim = shapes[f"{attention}.norm_q.weight"][0]
    return {"attention_head_dim": head_dim, "num_attention_heads": shapes[f"{attention}.to_q.weight"][0] // head_dim}


def streams(shapes: Shapes, image: str, text: str) -> dict[str, Any]:
    """The configuration that follows from the layers that embed the two streams."""
    (width, channels), head_dim = shapes[f"{image}.weight"], shapes["transformer_blocks.0.attn.norm_q.weight"][0]
    return {
        "in_channels": channels,
        "joint_attention_dim": shapes[f"{text}.weight"][1],
        "attention_head_dim": head_dim,
        "num_attention_heads": width // head_dim,
        "num_layers": depth(shapes, "transformer_blocks"),
    }


def flux(shapes: Shapes) -> dict[str, Any]:
    config, outputs = streams(shapes, "x_embedder", "context_embedder"), shapes["proj_out.weight"][0]
    config["num_single_layers"] = depth(shapes, "single_transformer_blocks")
    return config | ({"out_channels": outputs} if outputs != config["in_channels"] else {})
