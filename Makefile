# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all test-oldest test-integrations test-hip-headers memcheck lint setup clang

demo: $(READY)
	$(BIN)/python -m tl_ext.cli.demo

test: $(READY) clang
	$(BIN)/pytest

test-all: $(READY) clang
	$(BIN)/pytest --all

# With the TileLang that vLLM and SGLang pin, laid over the environment's.
test-oldest: $(READY) clang build/oldest
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest

build/oldest: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $@ tilelang==0.1.12 apache-tvm-ffi==0.1.11

# vLLM pins its own torch and TileLang, so it gets an environment of its own. That takes about 10 GB,
# and a recent pip: 23.2 cannot resolve vLLM's CUDA packages.
test-integrations: build/integrations/.ready
	build/integrations/bin/pytest -n0 tests/vllm_plugin tests/integrations

build/integrations/.ready: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(@D)
	$(@D)/bin/pip install --quiet --editable '.[nvcc,transformers,vllm]' hypothesis peft pytest pytest-xdist
	touch $@

# Builds AMD's kernels against HIP's real headers and TileLang's, as a ROCm user's hipcc will. Needs micromamba.
test-hip-headers: $(READY) clang build/rocm/bin/hipcc
	ROCM_PATH=$(CURDIR)/build/rocm $(BIN)/pytest --all tests/gemm/test_assembly.py tests/rocm -k 'gfx or rocm_launch'

build/rocm/bin/hipcc: scripts/stand-in-rocm
	scripts/stand-in-rocm build/rocm

# Needs a GPU. Without torch's caching, each tensor is an allocation of its own, with edges that the tool can see.
RAGGED := $(BIN)/pytest -m cuda -k '(test_product and not 256x512x640) or test_clusters or odd_sizes or quantised_on_a_gpu or schedule_on_a_gpu or two_on_a_gpu or width_on_a_gpu or experts_on_a_gpu or (test_moe or test_grouped) and not graph'
memcheck: $(READY)
	$(RAGGED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=tl_ext_ $(RAGGED) -n 0

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find -L tl_ext -name '*.h' -o -name '*.cpp')
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY) clang

clang:
	scripts/install-clang

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
