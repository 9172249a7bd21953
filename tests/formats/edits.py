"""Changes to stored files, as a user would make them."""

import json

import onnx_ir as ir


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def forget_digests(bundle):
    """What the error tells someone to do who has edited a bundle on purpose."""
    edit_json(bundle / "manifest.json", lambda content: content.pop("xxh128", None))


def promise(bundle, **options):
    """Make the manifest and every fused node say so, as an export with those options would."""
    model = ir.load(bundle / "model.onnx")
    for node in (node for node in model.graph if node.domain == "trt_attn"):
        for name, value in options.items():
            node.attributes[name] = ir.convenience.convert_attribute(name, value)
    ir.save(model, bundle / "model.onnx")
    edit_json(bundle / "manifest.json", lambda content: content["options"].update(options))
    forget_digests(bundle)
