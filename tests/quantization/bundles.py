"""The few quantised bundles that the tests share. Each has several forms of GEMM, since an export is slow."""

import torch
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import seeded
from tests.exporter.test_lora import linear_layers, lora_for
from trt_attn.families import family_for
from trt_attn.sizes import Size

_ONE_HEAD = {"num_attention_heads": 1}
# The family, changes to its configuration, and the options of the export.
CASES = {
    "fp8": (
        "flux1",
        _ONE_HEAD | {"num_layers": 1, "num_single_layers": 1},
        {"quantize": ["fp8", "x_embedder=fp8,*.add_k_proj=none"], "lora": True},
    ),
    "int8": ("flux2", _ONE_HEAD | {"num_layers": 1, "num_single_layers": 0}, {"quantize": "int8", "dtype": "fp16"}),
    "nvfp4": (
        "qwen",
        _ONE_HEAD | {"num_layers": 6},
        {"quantize": ["nvfp4", "*.3.txt_mlp=int8"], "calibration": True, "precision": "fp8"},
    ),
}


def calls_for(model, count=4):
    family = family_for({"_class_name": type(model).__name__, **model.config})
    for index in range(count):
        given = family.example_inputs(Size(64, 64), 1, 8, torch.Generator().manual_seed(index))
        given = {name: x.bfloat16() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in given.items()}
        yield given | {"timestep": torch.tensor([1 - index / count])}


def export(case, folder):
    family, changes, options = CASES[case]
    model, options = seeded(family, **changes), dict(options)
    model.save_pretrained(source := folder.with_name(f"{folder.name} checkpoint"))
    if options.get("lora"):
        options["lora"] = source / "lora.bin"
        save_file(lora_for(linear_layers(model.state_dict(), "to_q", "proj_mlp"), "transformer."), options["lora"])
    if options.get("calibration"):
        options["calibration"] = source / "capture"
        with trt_attn.capture(model, options["calibration"], step="all"):
            for call in calls_for(model):
                model(**call)
    trt_attn.export(source, folder, **options)
