"""Hub ids, through the real client and a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tests.exporter.models import original_tensors
from tests.exporter.test_sources import assert_reads_as, model_of
from trt_attn import TrtAttnError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.origin import Origin
from trt_attn.exporter.pipeline import PipelineExport

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    state = SimpleNamespace(files=tmp_path / "served", cache=tmp_path / "cache", sent=[], revisions=[])

    class Handler(BaseHTTPRequestHandler):
        def list_files(self):
            """For both the repository's record and its tree."""
            names = [str(file.relative_to(state.files)) for file in state.files.rglob("*") if file.is_file()]
            tree = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            record = {"id": "maker/flux", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            data = json.dumps(tree if "/tree/" in self.path else record).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            if self.path.startswith("/api/models/maker/flux"):
                return self.list_files()
            _, _, repo, _, revision, name = [*self.path.split("/", 5), "", "", "", ""][:6]
            file = state.files / name
            error = {"gated": "GatedRepo", "flux": None if file.is_file() else "EntryNotFound"}.get(
                repo, "RepoNotFound"
            )
            data = b"" if error else file.read_bytes()
            self.send_response({None: 200, "EntryNotFound": 404}.get(error, 401))
            self.send_header(*(("X-Error-Code", error) if error else ("ETag", f'"{hashlib.sha256(data).hexdigest()}"')))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET" and not error:
                state.sent.append(name)
                state.revisions.append(revision)
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        state.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


def test_only_the_transformer_is_fetched_and_the_cache_then_serves(hub):
    (model := model_of("flux1")).save_pretrained(hub.files / "transformer", max_shard_size="8MB")
    needed = sorted(f"transformer/{path.name}" for path in (hub.files / "transformer").iterdir())
    model.save_pretrained(hub.files / "transformer", variant="fp16")
    shutil.copytree(hub.files / "transformer", hub.files / "vae")
    snapshot = assert_reads_as("maker/flux", model).path
    assert sorted(hub.sent) == needed
    assert set(hub.revisions[1:]) == {COMMIT}

    hub.go_offline()
    assert all(path.is_symlink() for path in snapshot.iterdir())
    for source in ("maker/flux", snapshot, snapshot.parent, hub.cache / "models--maker--flux"):
        assert assert_reads_as(source, model).path == snapshot
    with pytest.raises(TrtAttnError, match="maker/other .* the Hub did not serve it"):
        Checkpoint.open("maker/other")


def test_components_fetch_one_set_of_each_part_and_the_cache_then_serves(hub, trained_pipeline, tmp_path):
    def plan():
        origin = Origin("maker/flux", Checkpoint.open("maker/flux"), None, True, [], [])
        return PipelineExport(origin.pipeline, origin.checkpoint, "all", tmp_path / "bundle", None, None, origin.learn)

    shutil.copytree(trained_pipeline, hub.files)
    needed = sorted(str(file.relative_to(hub.files)) for file in hub.files.rglob("*") if file.is_file())
    for other in ("flux1-dev.safetensors", "text_encoder/model.fp16.safetensors", "text_encoder/pytorch_model.bin"):
        (hub.files / other).write_bytes(b"not to be fetched")
    assert plan().names == ["text_encoder", "text_encoder_2", "vae"]
    (snapshot,) = hub.cache.glob("*/snapshots/*")
    assert sorted(str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()) == needed
    hub.go_offline()
    assert plan().names == ["text_encoder", "text_encoder_2", "vae"]


def test_one_file_of_a_repository_at_a_revision(hub):
    (hub.files / "weights").mkdir(parents=True)
    save_file(original_tensors(model_of("flux1")), hub.files / "weights" / "flux.safetensors")
    assert_reads_as("maker/flux/weights/flux.safetensors@v2", model_of("flux1"))
    assert (hub.sent, hub.revisions) == (["weights/flux.safetensors"], ["v2"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("maker/gated", "maker/gated is gated. Accept its licence at .*/maker/gated, and log in: hf auth login"),
        ("maker/nothing", "maker/nothing does not exist, as a path or on the Hub"),
        ("maker/flux", "maker/flux has no config.json"),
        ("models/flux.safetensors", "models/flux.safetensors does not exist. Pass"),
    ],
)
def test_refusals(hub, source, message):
    with pytest.raises(TrtAttnError, match=message):
        Checkpoint.open(source)


def test_another_kind_of_model_on_the_real_hub_is_refused_by_its_configuration():
    with pytest.raises(TrtAttnError, match=r"describes \['Dinov2Model'\].*trt_attn.export\(module"):
        Checkpoint.open("facebook/dinov2-small")
