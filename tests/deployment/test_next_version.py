"""A further `deploy` changes only what it is told to."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

import trt_attn
from tests.runtime.stand_ins import add_engine
from trt_attn import TrtAttnError
from trt_attn.deployment import wheel
from trt_attn.formats import repository
from trt_attn.serving.rollout import Release

VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def _no_wheel(monkeypatch):
    """It takes most of a tiny deploy's time."""
    monkeypatch.setattr(wheel, "write", lambda *folders: None)


@pytest.fixture
def deploy(released):
    def deploy(name="new", **options):
        return trt_attn.deploy(released / "bundle", released / name, runtime="ort-cpu", **options)

    return deploy


def brighten(pipeline):
    """Returns the VAE's new file."""
    tensors = load_file(pipeline / VAE)
    save_file(tensors | {"decoder.conv_out.bias": tensors["decoder.conv_out.bias"] + 0.25}, pipeline / VAE)
    return (pipeline / VAE).read_bytes()


def served_vae(folder):
    return (Release.read(folder).path("text_to_image") / "pipeline" / VAE).read_bytes()


def test_a_named_pipeline_is_kept_and_the_sources_is_followed(deploy, released):
    source = released / "bundle/pipeline"
    folder = deploy()
    retrained = brighten(source)
    assert served_vae(deploy()) == retrained
    source.rename(other := released / "other")
    assert served_vae(deploy(max_steps=3)) == retrained and served(folder) == (3, 3)

    shutil.copytree(other, source)
    named = brighten(other)
    deploy(pipeline=other)
    shutil.rmtree(other)
    assert [served_vae(deploy()), served_vae(deploy())] == [named, named]
    trt_attn.rollback(folder, to=2)
    assert served_vae(deploy()) == retrained


def served(folder):
    return tuple(Release.read(folder).sources.values())


def test_transformer_only_holds_until_a_pipeline_is_given(deploy, released):
    deploy(transformer_only=True)
    assert served(deploy()) == (2,)
    with pytest.raises(TrtAttnError, match="--steps is for text_to_image.*give --pipeline"):
        deploy(steps=4)
    assert served(deploy(pipeline=released / "bundle/pipeline")) == (3, 3)
    kept = served_vae(deploy(transformer_only=True))
    assert brighten(released / "bundle/pipeline") != kept == served_vae(deploy())
    assert served(folder := deploy(text_tokens="1..8")) == (6, 6)
    assert repository.latest(folder).max_sequence_length == 512


def test_a_released_repository_keeps_its_padding_and_a_pipeline_that_is_not_its_sources(deploy, released, caplog):
    folder, source = released / "repository", released / "bundle/pipeline"
    copy = shutil.copytree(folder, released / "copy")
    named = brighten(copy / "text_to_image/1/pipeline")
    assert served_vae(deploy("copy")) == named

    assert repository.latest(folder).max_sequence_length == 16
    assert "Prompts still" not in caplog.text
    assert repository.latest(deploy("repository", text_tokens="1..64")).max_sequence_length == 16
    assert "only 16 tokens" in caplog.text and "give --max-sequence-length 512" in caplog.text
    assert repository.latest(deploy("repository", max_sequence_length=512)).max_sequence_length == 512
    retrained = brighten(source)
    assert served_vae(deploy("repository")) == retrained


def test_deploys_at_once_each_keep_the_others_option(deploy):
    folder = deploy(transformer_only=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda options: deploy(**options), [{"instances": 2}, {"max_queue": 5}]))
    settings = repository.latest(folder).settings
    assert (settings.instances, settings.max_queue) == (2, 5)


def test_an_engine_too_short_for_the_padding_makes_no_other_image_unasked(released):
    def deploy(name, **options):
        return repository.latest(trt_attn.deploy(bundle, released / name, backend="python", **options))

    bundle, short = released / "bundle", "engine covers 1..16. Run .* --text-tokens 1..512, or .*-length 16"
    for pipeline in (None, bundle / "pipeline"):
        with pytest.raises(TrtAttnError, match=f"{short}, or leave text_to_image out with --transformer-only"):
            deploy("short", pipeline=pipeline)
    assert deploy("alone", transformer_only=True).pipeline is None
    assert deploy("short", max_sequence_length=16).padded_text == deploy("short").padded_text == (16, 16)
    add_engine(bundle, text_tokens="1..512")
    assert deploy("long", text_tokens="1..8").padded_text == (512, 512)
    add_engine(bundle, text_tokens="1..16")
    with pytest.raises(TrtAttnError, match=rf"{short}\.$"):
        deploy("long", transformer_only=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 9, "max_steps": 8}, "--steps is 9; use a whole number from 1 to 8"),
        ({"guidance": float("nan")}, "--guidance is nan"),
        ({"max_sequence_length": 513}, "use at most 512 for FluxPipeline"),
        ({"remove_lora": "ink"}, "--remove-lora names 'ink', but the served version has no LoRA"),
        ({"remove_lora": "ink", "lora": "ink=ink.safetensors"}, "both name ink"),
    ],
)
def test_a_bad_option_is_refused(deploy, released, options, message):
    with pytest.raises(TrtAttnError, match=message):
        deploy(**options)
    assert not (released / "new").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tokenizer_2/tokenizer.json", b"{", b"{,", "tokenizer_2/tokenizer.json is not valid JSON"),
        ("tokenizer_2/tokenizer.json", b'"model"', b'"other"', "diffusers cannot load .*bundle/pipeline"),
        ("text_encoder/config.json", b'"vocab_size": 128', b'"vocab_size": "128"', "text_encoder/config.json: .*vocab"),
        ("vae/config.json", b'"silu"', b'"sulu"', "vae/config.json: .*sulu"),
        (VAE, b"{", b"[", "is truncated or not a safetensors file"),
    ],
)
def test_a_pipeline_that_the_server_could_not_load_is_refused(deploy, released, name, old, new, message):
    file = released / "bundle/pipeline" / name
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with pytest.raises(TrtAttnError, match=message):
        deploy()
    assert not (released / "new").exists()


def test_a_part_that_cannot_be_listed_is_not_called_empty(deploy, released, monkeypatch):
    def refusing(list_folder):
        def refuse(path="."):
            if path == released / "bundle/pipeline/vae":
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return list_folder(path)

        return refuse

    for name in ("listdir", "scandir"):  # Permissions do not bind root, as whom the tests may run.
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.raises(TrtAttnError, match="^Permission denied: .*pipeline/vae. Give this user access"):
        deploy(pipeline=released / "bundle/pipeline")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_are_stored_as_plain_utf8_without_local_paths(deploy, released, encoding):
    source = released / "bundle/pipeline"
    (source / "tokenizer/chat_template.jinja").write_text("é {{ messages }}")
    files = [file for file in source.glob("**/*.j*") if file.parent.name != "transformer"]
    expected = {file.relative_to(source): file.read_bytes() for file in files}
    noted = source / "text_encoder/config.json"
    settings = json.loads(expected.pop(noted.relative_to(source)))
    noted.write_text(json.dumps(settings | {"_name_or_path": "C:\\Users\\me\\clip"}))
    for file in files:
        file.write_bytes(file.read_text().encode(encoding))
    stored = deploy() / "text_to_image/1/pipeline"
    assert {name: (stored / name).read_bytes() for name in expected} == expected
    assert json.loads((stored / "text_encoder/config.json").read_text()) == settings | {"_name_or_path": "clip"}
