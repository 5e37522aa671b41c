# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all memcheck lint setup

demo: $(READY)
	$(BIN)/python -m tl_ext.cli.demo

test: $(READY)
	$(BIN)/pytest

test-all: $(READY)
	$(BIN)/pytest --all

# Needs a GPU. Without torch's caching, each tensor is an allocation of its own, with edges that the tool can see.
RAGGED := $(BIN)/pytest tests/test_matmul_cuda.py -k 'test_product and not 256x512x640'
memcheck: $(READY)
	$(RAGGED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=tl_matmul $(RAGGED) -n 0

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
