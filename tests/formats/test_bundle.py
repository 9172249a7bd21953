"""A bundle is replaced whole or not at all, and nothing else is touched."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import trt_attn
from trt_attn import TrtAttnError
from trt_attn.formats.bundle import Bundle, replacing

pytestmark = pytest.mark.slow


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def write_second_version(old, content):
    manifest = json.loads((old / "manifest.json").read_text()) | {"weights_bytes": 3}
    (content / "manifest.json").write_text(json.dumps(manifest))
    (content / "model.onnx").write_text("new")
    (content / "model.onnx.data").write_text("new")


def killed_during(work):
    if (child := os.fork()) == 0:
        try:
            work(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "model.onnx", ".hidden"])
def test_a_folder_that_is_not_a_bundle_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    with pytest.raises(TrtAttnError, match=f"is not a bundle, and holds '{name}'"), replacing(tmp_path):
        pass
    assert contents(tmp_path) == {name: b'{"format_version": 1}'}


def test_a_file_is_never_overwritten(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(TrtAttnError, match="is not a folder"), replacing(tmp_path / "out"):
        pass


def test_replacing_keeps_the_users_files_and_drops_stale_engines_and_kernels(bundle):
    for name in (
        "notes.txt",
        "mine.engine",
        "tensorrt-0123456789abcdef.engine",
        "tensorrt-0123456789abcdef.engine.json",
    ):
        (bundle / name).write_text("old")
    (kernels := bundle / "kernels" / "sm_80").mkdir(parents=True)
    for name in ("a.launch", "a-sm_80-0.cubin", "mine.cubin"):
        (kernels / name).write_text("old")
    with replacing(bundle) as content:
        write_second_version(bundle, content)
    assert contents(kernels).keys() == {"mine.cubin"}
    after = contents(bundle)
    assert after.keys() == {"kernels", "notes.txt", "mine.engine", "manifest.json", "model.onnx", "model.onnx.data"}
    assert after["model.onnx"] == b"new"


def with_engine_and_kernel(folder):
    files = ["tensorrt-0.engine", "tensorrt-0.engine.json", "kernels/sm_80/a.launch", "kernels/sm_80/a-sm_80-0.cubin"]
    (folder / "kernels/sm_80").mkdir(parents=True)
    for name in files:
        (folder / name).write_text("built")
    return [folder / name for name in files]


def test_the_same_export_keeps_engines_and_kernels_and_records_only_its_source(bundle, shared_checkpoint, tmp_path):
    built, moved = with_engine_and_kernel(bundle), shutil.copytree(shared_checkpoint, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text()) | {"_name_or_path": str(tmp_path / "private")}
    (moved / "config.json").write_text(json.dumps(config))
    (bundle / "model.onnx.data").write_bytes(b"damaged")
    trt_attn.export(moved, bundle, config=moved)
    assert all(file.exists() for file in built)
    (opened := Bundle.open(bundle)).verify()
    assert opened.source == moved
    assert (bundle / "manifest.json").read_text().count(str(tmp_path)) == 1
    assert b"site-packages" not in (bundle / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["xxh128"].update(weights="0" * 32),
        lambda manifest: manifest["xxh128"].update(graph="0" * 32),
        lambda manifest: manifest["options"].update(deterministic=True),
        lambda manifest: manifest.pop("xxh128"),
    ],
)
def test_any_change_of_the_model_drops_them(bundle, change):
    built, manifest = with_engine_and_kernel(bundle), json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    with replacing(bundle) as content:
        (content / "manifest.json").write_text(json.dumps(manifest))
    assert not any(file.exists() for file in built)


def test_an_interrupt_leaves_the_old_bundle(bundle):
    before = contents(bundle)
    with pytest.raises(KeyboardInterrupt), replacing(bundle) as content:
        write_second_version(bundle, content)
        raise KeyboardInterrupt
    assert contents(bundle) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_no_bundle_and_the_next_run_clears_its_files(shared_bundle, tmp_path):
    def work(then):
        with replacing(tmp_path / "out") as content:
            write_second_version(shared_bundle, content)
            then()

    killed_during(work)
    assert not (tmp_path / "out").exists()
    work(lambda: None)
    assert list(contents(tmp_path)) == ["out"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_while_the_files_move_in_is_finished_by_the_next_reader(bundle):
    def work(kill):
        replace = Path.replace
        Path.replace = lambda source, target: (replace(source, target), kill())
        with replacing(bundle) as content:
            write_second_version(bundle, content)

    killed_during(work)
    assert Bundle.open(bundle).manifest.weights_bytes == 3
    assert contents(bundle)["model.onnx"] == contents(bundle)["model.onnx.data"] == b"new"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", lambda data: data[:50], "manifest.json is damaged: it is not JSON"),
        ("manifest.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 99'), "version 99"),
        ("model.onnx.data", lambda data: data[:-1], "bytes, expected"),
        ("model.onnx", lambda data: data[:5000], "is damaged"),
        ("model.onnx", lambda data: data.replace(b"trt_attn", b"trt_attX"), "blocks.0.attn has 0 FusedQKNormRope"),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, name, damage, message):
    (bundle / name).write_bytes(damage((bundle / name).read_bytes()))
    with pytest.raises(TrtAttnError, match=message):
        Bundle.open(bundle).load_model()
