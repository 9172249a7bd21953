"""Which ports the Dockerfile and the printed command open. No Docker engine runs here, so their words are checked."""

import json
import shlex
import shutil

import pytest

import trt_attn
from tests.compatibility.interface import call_for
from tests.runtime.stand_ins import add_engine
from trt_attn import TrtAttnError
from trt_attn.deployment import container


def image_command(folder):
    return json.loads((folder / "Dockerfile").read_text().rpartition("\nCMD ")[2])


def printed(folder):
    """The ports that `docker run` publishes, its options, and the command that it gives the container."""
    run = shlex.split(container.command(folder).partition(" && ")[2])
    image = run.index("trt-attn-server")
    return [run[at + 1] for at in range(image) if run[at] == "-p"], " ".join(run[:image]), run[image + 1 :]


def test_serve_in_the_image_needs_a_key_unless_only_tritons_ports_are_of_use(shared_bundle, shared_pipeline, tmp_path):
    folder = trt_attn.deploy(shared_bundle, tmp_path / "repo", backend="python")
    ports, options, command = printed(folder)
    assert ports == ["127.0.0.1:8000-8002:8000-8002"] and "--env" not in options
    assert call_for(shlex.join(command[1:])).items() >= {"host": "0.0.0.0", "no_auth": "True"}.items()

    trt_attn.deploy(shared_bundle, folder, pipeline=shared_pipeline)
    ports, options, command = printed(folder)
    assert ports == ["127.0.0.1:8003:8003"] and "--env TRT_ATTN_API_KEY " in options and not command
    arguments = call_for(shlex.join(image_command(folder)[1:]))
    with pytest.raises(TrtAttnError, match="Set TRT_ATTN_API_KEY"):
        trt_attn.serve(folder, host=arguments["host"], no_auth=arguments["no_auth"] == "True")


def test_triton_alone_is_closed_and_the_printed_command_opens_no_port_for_inference_to_a_browser(
    shared_bundle, tmp_path
):
    add_engine(bundle := shutil.copytree(shared_bundle, tmp_path / "bundle"))
    folder = trt_attn.deploy(bundle, tmp_path / "repo", backend="tensorrt")
    closed, (ports, _, opened) = image_command(folder), printed(folder)
    assert closed[-3:] == ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--metrics-address=127.0.0.1"]
    assert opened == [*closed[:-2], "--grpc-address=0.0.0.0", "--metrics-address=0.0.0.0"]
    assert ports == ["127.0.0.1:8001-8002:8001-8002"]
