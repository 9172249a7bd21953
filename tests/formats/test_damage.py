"""Every damaged stored file gets a sentence that names the file and the key."""

import json
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import trt_attn
from tests.compatibility.release import unpack
from tests.formats.edits import edit_json
from trt_attn import TrtAttnError
from trt_attn.formats import engines, repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import read_capture

pytestmark = pytest.mark.slow


MISSING = object()
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


class JsonFile:
    def __init__(self, file, read, optional):
        """`optional` has the keys under which a value may be missing or of any type, since nothing depends on it."""
        self.file, self.read, self.optional = file, read, optional
        self.content = self.load()

    def load(self):
        return json.loads(self.file.read_text())

    def save(self, content):
        self.file.write_text(json.dumps(content))

    def error_after(self, keys, value):
        content = json.loads(json.dumps(self.content))
        parent = reduce(getitem, keys[:-1], content)
        if value is MISSING:
            del parent[keys[-1]]
        else:
            parent[keys[-1]] = value
        self.save(content)
        try:
            self.read(self.file)
        except TrtAttnError as error:
            assert self.file.name in str(error)
            return str(error).replace(str(self.file.parent), "")
        return None


class CaptureFile(JsonFile):
    def load(self):
        self.tensors = {name: x.clone() for name, x in load_file(self.file).items()}
        with safe_open(self.file, "pt") as file:
            return file.metadata() | {"arguments": json.loads(file.metadata()["arguments"])}

    def save(self, content):
        save_file(self.tensors, self.file, {k: x if isinstance(x, str) else json.dumps(x) for k, x in content.items()})


@pytest.fixture(scope="module", params=["manifest", "engine record", "deployment", "capture"])
def stored(request, tmp_path_factory):
    folder = unpack(tmp_path_factory.mktemp("released"))
    if request.param == "manifest":
        file = folder / "bundle/manifest.json"
        return JsonFile(file, lambda _: Bundle.open(file.parent).load_model(), {"config", "fusion"})
    if request.param == "engine record":
        return JsonFile(next(folder.glob("bundle/*.engine.json")), lambda x: engines.EngineRecord.from_file(x, ""), {})
    if request.param == "deployment":
        file = folder / "repository/transformer/1/deployment.json"
        return JsonFile(file, lambda _: repository.latest(folder / "repository"), {"config", "settings"})
    return CaptureFile(folder / "capture.safetensors", read_capture, {})


def all_keys(value, above=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*above, key)
        yield from all_keys(each, (*above, key))


def test_a_wrong_type_is_named_by_its_key(stored):
    for keys in all_keys(stored.content):
        if not {*keys[:-1]} & {*stored.optional}:
            error, path = stored.error_after(keys, [[None]]), keys[:-1] if "attributes" in keys else keys
            assert error and ".".join(map(str, path)) in error and str(keys[-1]) in error, keys


def test_a_missing_key_is_named(stored):
    """Where the keys are names of tensors or attributes, only some can be known to be missing."""
    open_ended = {*stored.optional, "attributes", "inputs", "arguments"}
    for keys in (keys for keys in all_keys(stored.content) if isinstance(keys[-1], str)):
        error = stored.error_after(keys, MISSING)
        assert keys[-1] in error if error else open_ended & {*keys[-2:-1]}, keys


def test_any_value_anywhere_is_read_or_refused_in_a_sentence(stored):
    @settings(max_examples=150)
    @given(st.sampled_from(list(all_keys(stored.content))), ANY_JSON)
    def check(keys, value):
        assert "\n" not in (stored.error_after(keys, value) or "")

    check()


@pytest.mark.parametrize("name", ["bundle/manifest.json", "bundle/model.onnx", "capture.safetensors"])
def test_any_bytes_anywhere_are_read_or_refused_by_the_files_name(released, name):
    original = (file := released / name).read_bytes()

    @given(st.integers(0, min(len(original), 4000)), st.binary(max_size=4), st.booleans())
    def check(position, damage, cut):
        file.write_bytes(original[:position] + damage + (b"" if cut else original[position + len(damage) :]))
        try:
            Bundle.open(released / "bundle").load_model()
            read_capture(released / "capture.safetensors")
        except TrtAttnError as error:
            assert file.name in str(error)

    check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["source"]["config"].update(attention_head_dim="16"), "source.config.attention_head_dim is '16'"),
        (lambda x: x["source"]["config"].update(_class_name="Other"), "source.config._class_name is 'Other'"),
        (lambda x: x["options"].update(controlnet="many"), "options.controlnet is 'many'"),
        (lambda x: x.update(xxh128={"graph": "0" * 32}), "xxh128.weights is missing"),
        (lambda x: x["stages"].pop(0), r"stages.0.inputs.\w+ is .*, which no earlier stage gives"),
        (lambda x: x["stages"].pop(), "stages does not end with the graph's output, sample"),
        (lambda x: x["stages"][1].update(path="other"), "stages.1.path is 'other'"),
        (lambda x: x["stages"][1]["inputs"].pop("cos"), "stages.1.inputs has no .*cos"),
    ],
)
def test_compare_names_the_key(released, change, message):
    edit_json(released / "bundle/manifest.json", change)
    with pytest.raises(TrtAttnError, match=f"manifest.json .*: {message}"):
        trt_attn.compare(released / "bundle", backend="ort-cpu", size=32)


def test_a_damaged_engine_record_is_passed_over_with_a_warning(released, caplog):
    edit_json(next(released.glob("bundle/*.engine.json")), lambda x: x["recipe"]["bounds"].pop("batch"))
    assert not engines.stored(Bundle.open(released / "bundle"))
    assert ".engine.json is damaged: recipe.bounds.batch is missing" in caplog.text


def test_a_controlnet_that_was_given_as_a_number_opens(released):
    edit_json(released / "bundle/manifest.json", lambda x: x["options"].update(controlnet=5))
    assert Bundle.open(released / "bundle").manifest.options.controlnet == "5"
