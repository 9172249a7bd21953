"""What the system or ONNX Runtime raises reaches users as one line, with the cause and the fix."""

import errno
import os
import pickle
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

import trt_attn
from tests.test_cli import run_here
from trt_attn import TrtAttnError
from trt_attn.errors import explaining_os_errors
from trt_attn.ops.nodes import new_model
from trt_attn.plugins.ort import session


def test_a_path_that_the_system_refuses(shared_checkpoint, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(TrtAttnError, match=r"^Not a directory: .*file/in\. Check the path\.$") as caught:
        trt_attn.export(shared_checkpoint, tmp_path / "file/in/out")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, NotADirectoryError)
        assert (error.errno, str(error)) == (errno.ENOTDIR, str(caught.value))
    assert run_here(monkeypatch, "export", shared_checkpoint, "-o", tmp_path / "file/in/out") == 2
    assert capsys.readouterr().err == f"Error: {caught.value}\n"


@pytest.mark.parametrize("step", ["load", "build", "compare", "bench"])
def test_a_bundle_that_may_not_be_read(shared_bundle, monkeypatch, step):
    def refuse(path):  # Modes would not stop root.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(TrtAttnError, match=r"^Permission denied: .*manifest.json. Give this user access") as caught:
        getattr(trt_attn, step)(shared_bundle)
    assert isinstance(caught.value, PermissionError)


def test_a_librarys_error_without_an_errno_keeps_its_builtin_class():
    class NotCached(FileNotFoundError):
        pass

    with pytest.raises(FileNotFoundError, match=r"^No such model\.$") as caught, explaining_os_errors():
        raise NotCached("No such model")
    again = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(again, TrtAttnError) and isinstance(again, FileNotFoundError) and str(again) == "No such model."


def test_a_step_can_still_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(trt_attn.export)) is trt_attn.export


@pytest.mark.parametrize(
    ("op_type", "second", "message"),
    [
        ("Gather", [9], "run the graph: .*Gather.* out of data bounds.*indices are in range"),
        ("Reshape", [3], r"run the graph: .*Reshape.* cannot be reshaped.*Check the inputs' sizes"),
        ("Expand", [2**45, 4], "run the graph: .*Free some memory"),
        ("Invented", [0], "load the graph: .*Invented.*export the model again"),
    ],
)
def test_onnx_runtimes_errors(op_type, second, message):
    inputs = [ir.val("x", ir.DataType.FLOAT, ["n"]), ir.val("y", ir.DataType.INT64, [len(second)])]
    node = ir.node(op_type, inputs, outputs=[ir.val("out", ir.DataType.FLOAT)])
    model = new_model(ir.Graph(inputs, node.outputs, nodes=[node], name="g"))
    with pytest.raises(TrtAttnError, match=f"^ONNX Runtime could not {message}") as caught:
        session.run(session.create_session(model), {"x": torch.ones(4), "y": torch.tensor(second)})
    assert not any(noise in str(caught.value) for noise in ("\n", "ONNXRuntimeError", ".cc:", ".h:", "::"))
