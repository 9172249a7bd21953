PYTHON ?= python3
BIN := .venv/bin

# A machine with an NVIDIA GPU gets CuPy, TensorRT and PyTorch's CUDA build. Any other builds engines with TensorRT-RTX.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
ifeq ($(HAS_GPU),0)
EXTRAS := dev,serve,rtx
else
EXTRAS := dev,serve,rtx,cupy,tensorrt
# With ===, a +cpu build does not match.
CUDA_TORCH := torch===$(shell sed -n 's/^torch==//p' constraints.txt)
endif
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: demo gpu-check test test-quick lint wheel-check install

demo: $(INSTALLED)
	$(BIN)/trt-attn demo

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
test: $(INSTALLED)
	$(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) -m "not slow"

# It installs nothing, so it also runs on a machine with no network, in the Python that is there.
REPORT ?= gpu-check.md
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m tests.gpu_check --report "$(REPORT)"

# mypy and import-linter cannot follow the package-dir mapping, so they check a copy in the installed layout.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r trt_attn build/typed/ && cp -r exporter plugins build/typed/trt_attn/
	cd build/typed && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache trt_attn

wheel-check: $(INSTALLED)
	.ci/check-wheel

install: $(INSTALLED)

# nvidia-pytriton is only for the tritonserver inside it, and its requirements would hold numpy below 2.
$(INSTALLED): pyproject.toml setup.py constraints.txt plugins/csrc/exports.map $(wildcard plugins/csrc/*/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trt-attn needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt $(CUDA_TORCH) --editable '.[$(EXTRAS)]'
	$(if $(filter x86_64,$(shell uname -m)),$(BIN)/pip install --no-deps 'nvidia-pytriton==0.7.*')
	touch $@
