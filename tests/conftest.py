import gc
import os
import random
import runpy
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from torch._logging._internal import trace_log

import trt_attn
from trt_attn.staging import locked

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Hypothesis mixes in the constants of whichever modules are imported, so its examples would depend on the tests' order.
providers.is_local_module_file = lambda path: False

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores, and a waiting thread spins.
    torch.set_num_threads(1)
    os.environ |= {"OMP_NUM_THREADS": "1", "ORT_INTRA_OP_NUM_THREADS": "1"}

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))

# pytest gives its handlers to each logger that does not propagate. If this logger has any, PyTorch describes every
# guard and graph of a trace to it.
trace_log.handlers, trace_log.propagate = [], True


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of PyTorch")
    _seed()


def pytest_runtest_call():
    """A test draws the same numbers whichever tests and fixtures ran before it."""
    _seed()


@pytest.fixture(scope="module", autouse=True)
def _freeze_older_objects():
    """Otherwise each full collection walks all that the earlier files imported and cached."""
    gc.collect()
    gc.freeze()


def _shared_root(tmp_path_factory):
    if inherited := os.environ.get("TESTS_SHARED_ROOT"):  # This run is one test of another.
        return Path(inherited)
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """One cache for all workers of a run, unless the caller chose a folder."""
    os.environ.setdefault("TRT_ATTN_CACHE", str(_shared_root(tmp_path_factory) / "kernels"))


@pytest.fixture(scope="session", autouse=True)
def _cache_export_tables():
    """For each trace PyTorch builds its table of ONNX translations anew, and looks up every composite op many times."""
    if find_spec("onnxscript") and "PYTEST_XDIST_WORKER" in os.environ:  # A short run would only pay for the import.
        from torch._export import utils
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
        utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)  # Those of C++ come with PyTorch itself.


def _once(tmp_path_factory, name, make):
    """A folder that the first worker to need it makes for all."""
    root = _shared_root(tmp_path_factory)
    (lock := root / f"{name}.lock").mkdir(exist_ok=True)
    with locked(lock):
        if not (root / name).exists():
            make(root / name)
    return root / name


@pytest.fixture(scope="session")
def shared_checkpoint(tmp_path_factory):
    """A small FLUX with seeded random weights, in shards. Not to be changed."""

    def save(folder):
        from tests.seeded_models import seeded_flux

        seeded_flux().save_pretrained(folder, max_shard_size="8MB")

    return _once(tmp_path_factory, "checkpoint", save)


@pytest.fixture(scope="session")
def shared_bundle(tmp_path_factory, shared_checkpoint):
    """Its bundle. Not to be changed."""
    return _once(tmp_path_factory, "bundle", lambda folder: trt_attn.export(shared_checkpoint, folder))


@pytest.fixture(scope="session")
def shared_fp32_bundle(tmp_path_factory, shared_pipeline):
    """The same model in fp32, from a whole pipeline. Not to be changed."""
    return _once(tmp_path_factory, "fp32 bundle", lambda folder: trt_attn.export(shared_pipeline, folder, dtype="fp32"))


@pytest.fixture(scope="session")
def shared_pipeline(tmp_path_factory):
    """A pipeline whose transformer is that model. Not to be changed."""

    def save(folder):
        from tests.seeded_models import seeded_pipeline

        seeded_pipeline().save_pretrained(folder)

    return _once(tmp_path_factory, "pipeline", save)


@pytest.fixture(scope="session")
def trained_pipeline(tmp_path_factory):
    """The folder of the demo's bf16 pipeline, which draws "a red circle" and the like at 64x64. Not to be changed."""
    from trt_attn.tools.demo import PIPELINE

    return _once(tmp_path_factory, "trained pipeline", lambda folder: shutil.copytree(PIPELINE, folder))


@pytest.fixture(scope="session")
def trained_bundle(tmp_path_factory, trained_pipeline):
    """Its bundle. Not to be changed."""
    return _once(tmp_path_factory, "trained bundle", lambda folder: trt_attn.export(trained_pipeline, folder))


@pytest.fixture(scope="session")
def trained_lora_bundle(tmp_path_factory, trained_pipeline):
    """Its bundle with LoRA inputs. Not to be changed."""

    def export(folder):
        trt_attn.export(trained_pipeline, folder, max_lora_rank=16)

    return _once(tmp_path_factory, "trained LoRA bundle", export)


@pytest.fixture(scope="session")
def pipeline_bundle(tmp_path_factory, trained_pipeline):
    """Its bundle with all components. Not to be changed."""

    def export(folder):
        trt_attn.export(trained_pipeline, folder, components="all")

    return _once(tmp_path_factory, "pipeline bundle", export)


@pytest.fixture(scope="session")
def video_bundle(tmp_path_factory):
    """The bundle of `tests.videos.wan22`, with both transformers and LoRA inputs. Not to be changed."""

    def export(folder):
        from tests.videos import wan22

        wan22().save_pretrained(source := folder.with_name("video pipeline"))
        trt_attn.export(source, folder, components="transformer_2", max_lora_rank=8)

    return _once(tmp_path_factory, "video bundle", export)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives the opened bundle of one of `tests.exporter.models.CASES`. Not to be changed."""

    def get(case):
        from tests.exporter.models import CASES, seeded
        from trt_attn.formats.bundle import Bundle

        def make(folder):
            family, changes, options = CASES[case]
            seeded(family, **changes).save_pretrained(source := folder.with_name(f"{case} checkpoint"))
            trt_attn.export(source, folder, **options)

        return Bundle.open(_once(tmp_path_factory, case, make))

    return get


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives the opened bundle of one of `tests.quantization.bundles.CASES`. Not to be changed."""

    def get(case):
        from tests.quantization.bundles import export
        from trt_attn.formats.bundle import Bundle

        return Bundle.open(_once(tmp_path_factory, f"quantized {case}", lambda folder: export(case, folder)))

    return get


@pytest.fixture
def checkpoint(shared_checkpoint, tmp_path):
    return shutil.copytree(shared_checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def bundle(shared_bundle, tmp_path):
    return shutil.copytree(shared_bundle, tmp_path / "bundle")


@pytest.fixture
def released(tmp_path):
    """A folder of tiny files that release 0.1.0 wrote."""
    from tests.compatibility.release import unpack

    return unpack(tmp_path / "released")
