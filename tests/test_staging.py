"""An output is written through whatever its name is, and never replaces an input."""

import errno
import fcntl
import json
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import trt_attn
from trt_attn import TrtAttnError
from trt_attn.staging import check_outputs, scratch_folder, whole_file


def write(path, text="report"):
    with whole_file(check_outputs({"--json": path})["--json"]) as file:
        file.write_text(text)


def read_while(pipe, work):
    with ThreadPoolExecutor(1) as pool:
        keep_open = os.open(pipe, os.O_RDWR)  # so that the reader ends, whatever the work does
        with pipe.open("rb") as stream:
            received = pool.submit(stream.read)
            try:
                work()
            finally:
                os.close(keep_open)
            return received.result()


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_written_through(tmp_path, name):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    assert read_while(pipe, lambda: write(tmp_path / name, "x" * 200_000)) == b"x" * 200_000
    assert stat.S_ISFIFO(pipe.lstat().st_mode) and (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("exists", [False, True])
def test_a_chain_of_symlinks_is_written_through(tmp_path, exists):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "first").symlink_to("elsewhere/second")
    (tmp_path / "elsewhere/second").symlink_to("file")
    if exists:
        (tmp_path / "elsewhere/file").write_text("a longer, older report")
    write(tmp_path / "first")
    assert (tmp_path / "elsewhere/file").read_text() == "report"
    assert (tmp_path / "first").is_symlink() and (tmp_path / "elsewhere/second").is_symlink()


def test_a_redirected_descriptor_keeps_its_file(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("before", file=log, flush=True)
        write(Path(f"/proc/self/fd/{log.fileno()}"), "report\n")
        print("after", file=log)
    assert (tmp_path / "log").read_text().split() == ["before", "report", "after"]


def test_a_failure_writes_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").write_text("old")
    (tmp_path / "link").symlink_to("file")

    def fail():
        for name in ("pipe", "file", "link"):
            with pytest.raises(KeyboardInterrupt), whole_file(tmp_path / name) as file:
                file.write_text("half")
                raise KeyboardInterrupt

    assert read_while(tmp_path / "pipe", fail) == b""
    assert ((tmp_path / "file").read_text(), len(list(tmp_path.iterdir()))) == ("old", 3)


def test_what_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    for name, message in {"loop": "Cannot write loop .*symbolic links", "socket": "is a socket"}.items():
        with pytest.raises(TrtAttnError, match=message):
            check_outputs({"--json": name})


def test_a_file_system_that_cannot_lock_is_refused_and_left_clean(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(TrtAttnError, match=r"Cannot lock .*\(No locks available\)"):
        write(tmp_path / "report")
    assert not any(tmp_path.iterdir())


def test_a_scratch_folder_in_use_outlives_another_runs_clean_up(tmp_path):
    with scratch_folder(tmp_path) as in_use:
        (in_use / "half").touch()
        write(tmp_path / "report")
        assert [entry.name for entry in in_use.iterdir()] == ["half"]
    assert [entry.name for entry in tmp_path.iterdir()] == ["report"]


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("option", ["json", "html", "save_inputs", "save_outputs"])
def test_compare_replaces_none_of_its_inputs(released, option, link):
    patterns = ["manifest.json", "model.onnx*", "*.engine*", "kernels/*/F*.launch", "pipeline/model_index.json"]
    patterns += ["pipeline/transformer/*", "pipeline/vae/*", "../capture.safetensors"]
    for index, file in enumerate([file for each in patterns for file in (released / "bundle").glob(each)]):
        before, name = file.read_bytes(), released / f"{index}.json" if link else file
        if link:
            link(name, file)
        with pytest.raises(TrtAttnError, match=f"part of the (bundle|checkpoint)|--inputs and --{option[:4]}"):
            trt_attn.compare(released / "bundle", inputs=released / "capture.safetensors", **{option: name})
        assert file.read_bytes() == before
    assert index == 13


def test_compare_writes_every_report_through_a_pipe_or_a_link(released):
    os.mkfifo(pipe := released / "pipe")
    (link := released / "bundle/report.html").symlink_to(released / "page")
    options = {"backend": "ort-cpu", "size": 32, "html": link, "json": pipe, "save_inputs": pipe, "save_outputs": pipe}
    text, documents = read_while(pipe, lambda: trt_attn.compare(released / "bundle", **options)).decode(), []
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        documents, text = [*documents, document], text[end:]
    assert (len(documents), documents[-1]["passed"]) == (3, True)
    assert link.is_symlink() and "<html" in (released / "page").read_text()


def test_capture_replaces_a_capture_but_no_part_of_a_model(released):
    class Model(torch.nn.Module):
        def forward(self, timestep):
            return timestep

    def capture(name):
        with trt_attn.capture(pipe, released / name):
            pipe.transformer(torch.ones(1))

    pipe = SimpleNamespace(transformer=Model(), config=SimpleNamespace(_name_or_path=released / "bundle/pipeline"))
    capture("capture.safetensors")
    for name in ("model.onnx.data", "pipeline/vae/config.json", "pipeline/text_encoder/model.safetensors"):
        with pytest.raises(TrtAttnError, match="is part of a model"):
            capture(f"bundle/{name}")


def test_export_does_not_replace_its_source(released):
    (weights := next(released.glob("bundle/pipeline/transformer/*.safetensors"))).replace(
        released / "bundle/model.onnx"
    )
    weights.symlink_to(released / "bundle/model.onnx")
    with pytest.raises(TrtAttnError, match="model.onnx is part of the checkpoint"):
        trt_attn.export(weights.parent, released / "bundle")
