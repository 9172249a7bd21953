"""A `cos` or mask that does not span the text and the image is refused by an engine, ONNX Runtime and `load`."""

import onnx_ir as ir
import pytest

from tests.runtime.pipelines import feed_for
from trt_attn import TrtAttnError
from trt_attn.backends.choice import open_step
from trt_attn.backends.tensorrt import builder, toolchain
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import new_model
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session

MESSAGE = "tokens must equal text_tokens + image_tokens"
JOINT_INPUTS = {"qwen": ["cos", "sin"], "chroma": ["attention_mask"]}


def build_opaque(inputs, feed, folder):
    """With the real TensorRT-RTX, which checks a profile as an engine checks a call. Like a plugin, the graph relates
    no input's shape to another's."""
    values = [ir.val(name, dtypes.ONNX[spec.dtype], ir.Shape(spec.shape)) for name, spec in inputs.items()]
    nodes = [ir.node("Identity", [x], outputs=[ir.val(f"{x.name}.copy", x.dtype)]) for x in values]
    model = new_model(ir.Graph(values, [node.outputs[0] for node in nodes], nodes=nodes, name="opaque"))
    smallest = feed_for(inputs, image_tokens=1, text_tokens=1)
    profile = {name: [list(each[name].shape) for each in (smallest, feed, feed)] for name in inputs}
    return bytes(builder.build_engine(model, folder, toolchain.best_toolchain(), profile))


def resized(inputs, names, change):
    right, wrong = feed_for(inputs, batch=2), feed_for(inputs, batch=2, image_tokens=16 + change)
    return right | {name: wrong[name] for name in names}


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)


@pytest.mark.parametrize("case", JOINT_INPUTS)
def test_the_engine_holds_the_checks(exported, tmp_path, case):
    inputs = exported(case).manifest.inputs
    engine = build_opaque(inputs, feed_for(inputs, batch=2), tmp_path)
    assert MESSAGE.encode() in engine
    assert b"Dimensions with name batch must be equal" in engine  # TensorRT's own check, for axes of one name


@pytest.mark.parametrize("change", [-1, 1])
@pytest.mark.parametrize("case", JOINT_INPUTS)
def test_every_backend_refuses_another_length(exported, tmp_path, case, change):
    bundle = exported(case)
    feed = resized(inputs := bundle.manifest.inputs, JOINT_INPUTS[case], change)
    with pytest.raises(TrtAttnError) as refusal:
        build_opaque(inputs, feed, tmp_path)
    assert f"{MESSAGE}. Give {' and '.join(JOINT_INPUTS[case])} an entry" in str(refusal.value)
    with pytest.raises(TrtAttnError, match=f"has tokens = {23 + change}, but the text with the image has 23"):
        open_step(bundle, "ort-cpu")(feed)
    with pytest.raises(Exception, match="FlashAttention.*mask" if case == "chroma" else "embeddings/Split.*split"):
        session.run(session.create_session(bundle.load_model(), bundle.path), feed)
