"""Starting and stopping the real tritonserver."""

import http.client
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.serving.client import openai_client, sample
from trt_attn import TrtAttnError, staging
from trt_attn.formats.bundle import Bundle
from trt_attn.serving import binary, network, process
from trt_attn.serving import server as serving
from trt_attn.serving.server import _scratch_folder
from trt_attn.serving.web_pages import PageFilter

pytestmark = pytest.mark.slow


ANY_PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0, "api_port": 0}
HOME = network.resolve("127.0.0.1")
# It loads at once, and passes the warm-up.
IDLE = """
import triton_python_backend_utils as triton
class TritonPythonModel:
    def execute(self, requests):
        return [triton.InferenceResponse([]) for _ in requests]
"""


@pytest.fixture(scope="module")
def deployed(shared_bundle, tmp_path_factory):
    return trt_attn.deploy(shared_bundle, tmp_path_factory.mktemp("deployed"), backend="python")


@pytest.fixture
def folder(deployed, tmp_path):
    return shutil.copytree(deployed, tmp_path / "repository")


def alive(processes):
    def running(each):
        try:
            return each.is_running() and each.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_the_command_listens_on_loopback_and_takes_its_children_along(folder, tmp_path, monkeypatch, number):
    (folder / "transformer/1/model.py").write_text(IDLE)
    ports = [word for name in ANY_PORTS for word in (f"--{name.replace('_', '-')}", "0")]
    # A shell that runs the tests in the background would leave SIGINT ignored.
    start = "import signal, trt_attn.cli as cli; signal.signal(2, signal.default_int_handler); cli.main()"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", start, "serve", folder, *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as cli:
        try:
            output = "".join(iter(lambda: cli.stdout.readline() or "END\n", "END\n"))
            assert "InferenceServerClient" in output, output
            server, *stubs = children = psutil.Process(cli.pid).children(recursive=True)
            scratch = Path(server.cwd()).parent
            assert scratch.stat().st_mode & 0o777 == 0o700
            sockets = server.net_connections() + psutil.Process(cli.pid).net_connections()
            listening = {each.laddr for each in sockets if each.status == "LISTEN"}
            regions = [each.path for each in server.memory_maps() if each.path.startswith("/dev/shm/trt_attn")]
        finally:
            cli.send_signal(number)
        assert "Traceback" not in cli.communicate()[0]
    printed = re.findall(r"on (127.0.0.1):(\d+)", output)
    assert {(host.removeprefix("::ffff:"), str(port)) for host, port in listening} == set(printed)
    assert len(printed) == 4 and stubs and regions
    assert cli.returncode == (-number if number == signal.SIGKILL else 0)
    assert number == signal.SIGKILL or not alive([server])
    deadline = time.monotonic() + 100
    while alive(children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not any(Path(region).exists() for region in regions)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    while number == signal.SIGKILL and scratch.exists():  # The next server removes it, and may be another test's.
        with _scratch_folder():
            assert time.monotonic() < deadline
    assert not scratch.exists()


def test_a_model_that_fails_to_load_shows_its_cause(folder):
    os.truncate(folder / "transformer/1/bundle/model.onnx.data", 10)
    before = psutil.Process().children(recursive=True)
    with pytest.raises(TrtAttnError, match=r"failed to load 'transformer' version 1: .*model.onnx.data has 10 bytes"):
        trt_attn.serve(folder, **ANY_PORTS)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_model_whose_process_dies_does_not_hang(folder, monkeypatch):
    monkeypatch.setattr(process, "_ZOMBIE_SECONDS", 0.5)
    (folder / "transformer/1/model.py").write_text("import os; os._exit(1)")
    with pytest.raises(TrtAttnError, match="did not start"):
        trt_attn.serve(folder, **ANY_PORTS)


def test_a_server_that_dies_is_an_error(folder):
    (folder / "transformer/1/model.py").write_text(IDLE)
    with trt_attn.serve(folder, **ANY_PORTS) as server:
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(TrtAttnError, match="killed by SIGKILL"):
            server.wait()


def test_losing_a_model_that_serves_is_an_error_that_quotes_no_request(folder, shared_bundle, monkeypatch, caplog):
    monkeypatch.setattr(process, "_ZOMBIE_SECONDS", 0.5)
    prints = "        print('a private prompt\\ntrt-attn: private too', flush=True)\n        return"
    (folder / "transformer/1/model.py").write_text(IDLE.replace("        return", prints))
    caplog.set_level(logging.INFO, "trt_attn.serving")
    with trt_attn.serve(folder, **ANY_PORTS) as server:
        with pytest.raises(KeyError, match="outputs|sample"):  # The model ran, and gave nothing.
            sample(server, "grpc", feed_for(Bundle.open(shared_bundle).manifest.inputs))
        for stub in psutil.Process(server.pid).children():
            stub.kill()
        with pytest.raises(TrtAttnError, match="a Python model's process died") as caught:
            server.wait()
    assert "private" not in str(caught.value) + caplog.text


def test_without_a_key_no_port_answers_a_web_page(folder, monkeypatch):
    def ask(connection, method, route, headers=None, body=None):
        connection.request(method, route, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()

    (folder / "transformer/1/model.py").write_text(IDLE)
    monkeypatch.setenv("TRT_ATTN_ALLOWED_HOSTS", "other.example, Images.example")
    pages = [{"Origin": "https://elsewhere.example"}, {"Origin": "null"}, {"Host": "elsewhere.example:8000"}]
    with trt_attn.serve(folder, **ANY_PORTS) as server:
        for address, method, route, status in [
            (server.api, "POST", "/v1/images/generations", 404),
            (server.api, "POST", "/v1/images/edits", 404),
            (server.api, "GET", "/v1/models", 200),
            (server.api, "GET", "/metrics", 200),
            (server.http, "POST", "/v2/repository/index", 200),
            (server.http, "POST", "/v2/logging", 200),
            (server.metrics, "GET", "/metrics", 200),
        ]:
            body = "{}" + " " * 2**20 if method == "POST" else None
            with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
                for page in pages:  # Each follows an ordinary request on the same connection.
                    assert ask(connection, method, route, {"Host": "images.example"}, body)[0] == status
                    refused, answer = ask(connection, method, route, page, body)
                    assert refused == 403 and "web page" in str(json.loads(answer)["error"])
        for address, route in [(server.api, "/health/ready"), (server.http, "/v2/health/ready")]:
            with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
                assert ask(connection, "GET", route, pages[-1])[0] == 200
        with closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
            in_chunks = ask(connection, "POST", "/v2/repository/index", body=iter([b"{", b"}"]))
            assert in_chunks == ask(connection, "POST", "/v2/repository/index") and "transformer" in in_chunks[1]
            assert ask(connection, "POST", "/v2/repository/index", pages[0], iter([b"{", b"}"]))[0] == 403
        with closing(http.client.HTTPConnection(server.http, timeout=120)) as connection:
            assert ask(connection, "POST", "/v2/repository/index", {"Content-Length": "many"})[0] == 400
        with pytest.raises(openai.PermissionDeniedError, match="add it to TRT_ATTN_ALLOWED_HOSTS"):
            openai_client(server).models.list(extra_headers=pages[-1])
        tritons = [
            found.laddr.port for found in psutil.Process(server.pid).net_connections() if found.status == "LISTEN"
        ]
        assert {str(port) for port in tritons} == {server.grpc.rpartition(":")[2]}

        with closing(http.client.HTTPConnection(server.http, timeout=120)) as idle:
            assert ask(idle, "GET", "/v2")[0] == 200
            server.stop()
        assert server._process._child.returncode == 0  # It did not wait for that connection until it was killed.


@given(
    st.ip_addresses().map(lambda address: network.bracketed(str(address)))
    | st.sampled_from(
        ["localhost", "LocalHost.", "gpu-box", "a.localhost", "host.docker.internal", "a.svc.cluster.local"]
    )
    | st.just("given.example"),
    st.sampled_from(["", ":8003"]),
    st.sampled_from(["{}.evil.example", "{}@evil.example", "evil.example/{}", "evil.example#{}", "evil.example, {}"]),
)
def test_only_a_host_that_no_site_can_have_passes(name, port, disguise):
    pages = PageFilter.for_host("given.example")
    assert pages.refusal(name + port, None) is None
    assert pages.refusal(name + port, f"http://{name}{port}")
    assert pages.refusal(disguise.format(name) + port, None)


def test_it_follows_rollback_and_outlives_a_version_that_cannot_load(folder, shared_bundle, caplog):
    """The second version warms up at a size that the first refuses."""

    def version_after(message):
        deadline = time.monotonic() + 200
        while message not in caplog.text:
            assert time.monotonic() < deadline and sample(server, "grpc", feed)
            time.sleep(0.2)
        caplog.clear()
        return sample(server, "grpc", feed)[1]

    caplog.set_level(logging.INFO, "trt_attn.serving")
    trt_attn.deploy(shared_bundle, folder, size="32..64")
    trt_attn.deploy(shared_bundle, folder, size="64..128")
    (folder / "transformer/1/model.py").write_text("raise ImportError('planted')")
    feed = feed_for(Bundle.open(shared_bundle).manifest.inputs)
    written = {path: path.stat().st_ctime_ns for path in folder.rglob("*")}
    with trt_attn.serve(folder, **ANY_PORTS) as server:
        assert version_after("Ready with version 3") == 3 and not openai_client(server).models.list().data
        assert {path: path.stat().st_ctime_ns for path in folder.rglob("*")} == written
        trt_attn.rollback(folder, to=1)
        assert version_after("Still serving version 3: transformer of version 1 did not load") == 3
        trt_attn.rollback(folder, to=2)
        assert version_after("Serving version 2") == 2
        shutil.copytree(folder / "transformer/1", folder / "transformer/4")
        trt_attn.rollback(folder, to=4)
        assert version_after("Still serving version 2") == 2
        assert trt_attn.prune(folder, keep=1) == [1, 3] and sample(server, "grpc", feed)[1] == 2


def test_it_follows_a_first_pipeline_and_release_010s_rollback_by_hand(
    folder, shared_bundle, shared_pipeline, tmp_path, caplog
):
    def served(version):
        deadline = time.monotonic() + 200
        while f"Serving version {version}." not in caplog.text:
            assert time.monotonic() < deadline and "Still serving" not in caplog.text
            time.sleep(0.1)
        return [each.version for each in openai_client(server).models.list()]

    caplog.set_level(logging.INFO, "trt_attn.serving")
    for _ in range(2):
        trt_attn.deploy(shared_bundle, folder, pipeline=shared_pipeline)
    for file in folder.glob("*/*/model.py"):
        file.unlink()
        file.write_text(IDLE)
    trt_attn.rollback(folder, to=1)
    with trt_attn.serve(folder, **ANY_PORTS) as server:
        trt_attn.rollback(folder, to=3)
        assert served(3) == [3]
        with staging.locked(folder):  # so that the test does not depend on which step `serve` sees
            for model in (folder / "text_to_image", folder / "transformer"):
                shutil.copy(model / "2/config.pbtxt", model)
                (model / "3").rename(tmp_path / model.name)
        assert served(2) == [2]


def test_the_image_gets_torchvision_for_any_version_with_a_processor(folder, shared_bundle, shared_pipeline):
    assert "torchvision" not in (folder / "Dockerfile").read_text()
    trt_attn.deploy(shared_bundle, folder, pipeline=shared_pipeline)
    assert "torchvision" not in (folder / "Dockerfile").read_text()
    (processor := folder / "text_to_image/2/pipeline/processor").mkdir()
    (processor / "preprocessor_config.json").write_text("{}")
    assert "torchvision" in (trt_attn.deploy(shared_bundle, folder) / "Dockerfile").read_text()


def test_beyond_loopback_it_needs_a_key_or_no_auth(deployed, monkeypatch):
    """It stops at the server's launch, so nothing listens beyond loopback."""

    def launch(_, flags, __):
        raise InterruptedError(" ".join(flags))

    listen, asked = network.listen, {}
    monkeypatch.setattr(serving, "Process", launch)
    monkeypatch.setattr(network, "listen", lambda name, at, _: asked.update({name: str(at)}) or listen(name, HOME, 0))
    for host in ("0.0.0.0", "::", "0", "192.0.2.1"):
        with pytest.raises(TrtAttnError, match="could use this server. Set TRT_ATTN_API_KEY .* or pass --no-auth"):
            trt_attn.serve(deployed, host=host)
    assert not asked
    with pytest.raises((InterruptedError, TrtAttnError), match="--grpc-address=0.0.0.0 "):
        trt_attn.serve(deployed, host="0.0.0.0", no_auth=True)
    assert asked == dict.fromkeys(("api", "http", "grpc", "metrics"), "0.0.0.0")
    monkeypatch.setenv("TRT_ATTN_API_KEY", "key")
    for no_auth in (False, True):
        with pytest.raises((InterruptedError, TrtAttnError), match="--grpc-address=127.0.0.1 "):
            trt_attn.serve(deployed, host="0.0.0.0", no_auth=no_auth)
        assert asked == {"api": "0.0.0.0"} | dict.fromkeys(("http", "grpc", "metrics"), "127.0.0.1")
    monkeypatch.setenv("TRT_ATTN_API_KEY", "")
    with pytest.raises(TrtAttnError, match="TRT_ATTN_API_KEY is empty"):
        trt_attn.serve(deployed, **ANY_PORTS)


def test_a_released_command_line_starts_although_the_apis_port_is_taken(folder, monkeypatch, caplog):
    (folder / "transformer/1/model.py").write_text(IDLE)
    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))  # The server can listen there, but no other test is given this port.
        http_port = reserved.getsockname()[1]
        monkeypatch.setattr(serving, "_API_PORT", other.getsockname()[1])
        with trt_attn.serve(folder, http_port=http_port, grpc_port=0, metrics_port=0) as server:
            assert network.is_ready(server.api, "/health/ready") and "so the API gets another" in caplog.text


@pytest.mark.parametrize("name", ANY_PORTS)
def test_a_taken_port_is_named(deployed, name):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(TrtAttnError, match=f"Port {port} on 127.0.0.1 is taken.*--{name.replace('_', '-')}"):
            trt_attn.serve(deployed, **ANY_PORTS | {name: port})


def test_bad_input_is_refused(deployed, folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TrtAttnError, match="HOSTS has 'https://a.example'. Give only"):
        patch.setenv("TRT_ATTN_ALLOWED_HOSTS", "https://a.example")
        trt_attn.serve(deployed, **ANY_PORTS)
    with pytest.raises(TrtAttnError, match="--grpc-port is 70000"):
        trt_attn.serve(deployed, **ANY_PORTS | {"grpc_port": 70000})
    record = folder / "transformer/1/deployment.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(TrtAttnError, match="format version 2, expected 1. Upgrade"):
        trt_attn.serve(folder, **ANY_PORTS)


def test_the_one_on_path_comes_first(deployed, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TrtAttnError, match="needs Triton's tensorrt backend, and no tritonserver is on PATH"):
        binary.locate("tensorrt", tmp_path)
    with monkeypatch.context() as patch, pytest.raises(TrtAttnError, match="pip install --no-deps 'nvidia-pytriton"):
        patch.setattr(binary, "find_spec", lambda _: None)
        trt_attn.serve(deployed, **ANY_PORTS)
    (script := tmp_path / "tritonserver").write_text("#!/bin/sh\necho mine got $1; exit 3\n")
    script.chmod(0o755)
    with pytest.raises(TrtAttnError, match="did not start: mine got --model-repository"):
        trt_attn.serve(deployed, **ANY_PORTS)
