"""No name in a user's file leaves its folder, and no command changes a file through a bundle's links."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import trt_attn
from tests.compatibility.release import assert_released_output, captured_feed
from tests.formats.edits import edit_json
from tests.runtime.stand_ins import add_engine
from trt_attn import TrtAttnError
from trt_attn.backends.choice import open_step
from trt_attn.formats import engines
from trt_attn.formats.bundle import FILES, Bundle, replacing
from trt_attn.formats.paths import is_plain_name

pytestmark = pytest.mark.slow


PENDING = ".trt-attn-pending"


@pytest.fixture
def bundle(released):
    return released / "bundle"


@pytest.fixture
def private(released):
    """A folder beside the bundle, which must stay as it is."""
    (folder := released / "private").mkdir()
    for name in ("notes.txt", "manifest.json", "sm_80/a.launch"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def export_again(bundle):
    with replacing(bundle) as content:
        for name in FILES:
            shutil.copy(bundle / name, content)


def deploy(bundle, **options):
    return trt_attn.deploy(bundle, bundle.parent / "new", backend="python", max_sequence_length=16, **options)


def in_hub_cache(folder, cache, shared):
    """As huggingface_hub lays it out. With `shared`, each blob is itself a link into the store of the whole cache."""
    root = cache / "models--someone--model"
    for file in (file for file in folder.rglob("*") if file.is_file()):
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        chain = [root / "snapshots/abc" / file.relative_to(folder), root / "blobs" / name]
        chain += [cache / "blobs" / name[:2] / name] if shared else []
        for link, target in zip(chain, [*chain[1:], None], strict=True):
            link.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(link):
                link.symlink_to(os.path.relpath(target, link.parent)) if target else shutil.copy(file, link)
    return root / "snapshots/abc"


@given(st.text("./\\a\0~", max_size=5))
@example("..")
def test_a_plain_name_is_an_entry_of_its_folder(name):
    inside = "\0" not in name and os.path.split(os.path.normpath(Path("/a/b", name))) == ("/a/b", name)
    assert is_plain_name(name) == inside


def test_a_link_with_the_pending_folders_name_is_not_followed(bundle, private):
    (bundle / PENDING).symlink_to(private)
    assert engines.stored(Bundle.open(bundle))
    export_again(bundle)
    assert not os.path.lexists(bundle / PENDING)


def test_a_stray_folder_with_that_name_replaces_nothing(bundle):
    for folder in (bundle / "notes", bundle / PENDING / "notes"):
        folder.mkdir(parents=True)
    (bundle / "notes/mine.txt").touch()
    assert engines.stored(Bundle.open(bundle))
    with pytest.raises(TrtAttnError, match="holds files that no export left there"):
        export_again(bundle)
    assert (bundle / "notes/mine.txt").exists()


@pytest.mark.parametrize(("name", "target"), [("kernels", ""), ("kernels/sm_80", "sm_80")])
def test_a_linked_kernels_folder_is_not_changed(bundle, private, name, target):
    shutil.rmtree(bundle / name, ignore_errors=True)
    (bundle / name).symlink_to(private / target)
    with pytest.raises(TrtAttnError, match="outside the bundle"):
        trt_attn.kernels(arch="sm_80", bundle=bundle)
    export_again(bundle)


def test_an_engines_names_are_replaced_and_not_written_through(bundle, private):
    engine = add_engine(bundle)
    record = engines.stored(Bundle.open(bundle))[engine]
    for file in (engine, engines.record_of(engine)):
        file.unlink()
        file.symlink_to(private / "notes.txt")
    engines.prefer(engine, record, None, None)
    assert add_engine(bundle) in engines.stored(Bundle.open(bundle))


@pytest.mark.parametrize("waiting", [None, (), FILES, FILES[1:]], ids=["plain", "all moved", "none moved", "mixed"])
def test_a_read_only_bundle_opens_if_it_is_whole(released, bundle, monkeypatch, waiting):
    """Permissions do not bind root, so each call that writes fails here as on a read-only mount."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    feed = captured_feed(released)
    if waiting is not None:
        (bundle / PENDING).mkdir()
        for name in waiting:
            shutil.copy(bundle / name, bundle / PENDING)
            (bundle / name).write_text("the old one")
    with monkeypatch.context() as patch:
        for call in ("unlink", "rmdir", "replace", "rename", "mkdir", "utime"):
            patch.setattr(os, call, refuse)
        if waiting == FILES[1:]:
            with pytest.raises(TrtAttnError, match=r"cut short, and cannot be finished \(Read-only file system\)"):
                Bundle.open(bundle)
            return
        sample = open_step(Bundle.open(bundle), "ort-cpu")(feed)
    assert_released_output(released, sample)


@pytest.mark.parametrize("name", ["../../private", "{private}", "vae/../../../private", ".", "", "a\0"])
def test_a_pipelines_part_stays_in_its_folder(bundle, private, name):
    part = {name.format(private=private): ["diffusers", "AutoencoderKL"]}
    edit_json(bundle / "pipeline/model_index.json", lambda content: content.update(part))
    with pytest.raises(TrtAttnError, match="model_index.json has a part .* expected the name of a folder"):
        deploy(bundle)


@pytest.mark.parametrize("entry", [["../../private/code", "Model"], [], ["diffusers"], [1, 2]])
def test_a_parts_library_is_a_name(bundle, entry):
    edit_json(bundle / "pipeline/model_index.json", lambda content: content.update(vae=entry))
    with pytest.raises(TrtAttnError, match="model_index.json is damaged: vae is"):
        deploy(bundle)


@pytest.mark.parametrize("shard", ["../vae/diffusion_pytorch_model.safetensors", "/a.safetensors", "..", "", 1, []])
def test_a_shard_lies_beside_its_index(bundle, shard):
    for name in ("transformer/diffusion_pytorch_model", "text_encoder/model"):
        (bundle / f"pipeline/{name}.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    for command in (lambda: deploy(bundle), lambda: trt_attn.export(bundle / "pipeline", bundle.parent / "new")):
        with pytest.raises(TrtAttnError, match="index.json has no weight_map of files in its folder"):
            command()


def test_a_caches_branch_names_a_snapshot(bundle, tmp_path):
    (tmp_path / "cache/refs").mkdir(parents=True)
    (tmp_path / "cache/refs/main").write_text(str(bundle / "pipeline"))
    with pytest.raises(TrtAttnError, match="refs/main holds .* expected a commit's hash"):
        trt_attn.export(tmp_path / "cache", tmp_path / "new")


@pytest.mark.parametrize(
    "source", [{"path": "../private"}, {"loras": [{"path": "a/../../b", "scale": 1.0}]}, {"variant": "../x"}]
)
def test_a_relative_source_stays_in_the_bundle(bundle, source):
    edit_json(bundle / "manifest.json", lambda content: content["source"].update(source))
    with pytest.raises(TrtAttnError, match=f"manifest.json is damaged: source.{next(iter(source))}[.a-z0]* is '"):
        Bundle.open(bundle)


@pytest.mark.parametrize("holder", ["initializer", "attribute", "subgraph"])
@pytest.mark.parametrize(
    ("key", "value"), [("location", "../private/notes.txt"), ("location", "manifest.json"), ("offset", "999999999")]
)
def test_external_data_lies_in_the_weights_file(bundle, holder, key, value):
    model = onnx.load(bundle / "model.onnx", load_external_data=False)
    tensor = next(each for each in model.graph.initializer if each.external_data)
    if holder != "initializer":
        original, node = tensor, model.graph.node.add(op_type="Constant", output=["extra"])
        if holder == "attribute":
            tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
        else:
            tensor = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g.initializer.add()
        tensor.CopyFrom(original)
    next(entry for entry in tensor.external_data if entry.key == key).value = value
    (bundle / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(TrtAttnError, match="model.onnx is damaged: .* (is stored in|lies outside)"):
        Bundle.open(bundle, strict=False).load_model()


@pytest.mark.parametrize("name", ["pipeline/vae/README.md", "pipeline/scheduler", "kernels/sm_90a/a.launch"])
def test_deploy_publishes_no_other_file_through_a_link(bundle, private, name):
    shutil.rmtree(bundle / name, ignore_errors=True)
    (bundle / name).symlink_to(private if name.endswith("scheduler") else private / "notes.txt")
    with pytest.raises(TrtAttnError, match="links to .*private.*, outside"):
        deploy(bundle)
    assert not (bundle.parent / "new").exists()


def test_parts_and_weights_may_be_shared_by_links(released, bundle):
    other = shutil.copytree(bundle / "pipeline", released / "other")
    (other / "model_index.json").unlink()
    for part in ("vae", "tokenizer", "scheduler"):
        shutil.rmtree(bundle / "pipeline" / part)
        (bundle / "pipeline" / part).symlink_to(other / part)
    (weights := bundle / "pipeline/text_encoder/model.safetensors").symlink_to(
        weights.rename(released / "a.safetensors")
    )
    version = deploy(bundle) / "text_to_image/1/pipeline"
    assert (version / "vae/config.json").read_bytes() == (other / "vae/config.json").read_bytes()
    assert (version / "text_encoder/model.safetensors").read_bytes() == weights.read_bytes()


@pytest.mark.parametrize("shared", [False, True])
def test_a_bundle_and_its_pipeline_work_from_the_hub_cache(released, bundle, shared):
    cached = in_hub_cache(bundle, released / "hub", shared)
    folder = trt_attn.deploy(cached, released / "new", backend="python", max_sequence_length=16)
    version = folder / "text_to_image/1/pipeline"
    assert (version / "vae/config.json").read_bytes() == (bundle / "pipeline/vae/config.json").read_bytes()
    assert shared or trt_attn.build(cached, size=32, batch=1, text_tokens=1).stat().st_size > 100_000
    assert trt_attn.compare(cached, backend="ort-cpu", size=32).passed
    assert_released_output(released, trt_attn.load(cached, backend="ort-cpu")(**captured_feed(released)).sample)
