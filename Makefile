# Empty, so that ARGS, a config file or SLOTWISE_MODEL can name the model. The command has the default.
MODEL ?=
ARGS ?=
BIN := .venv/bin
# The GPU targets also run where nothing can be installed, on the machine's own Python.
GPU_PYTHON = PYTHONPATH=.:kernels $(if $(wildcard .venv/.dev),$(BIN)/python,python3)
# Tests run in a network namespace that holds only loopback, where one can be made.
ISOLATED = $(shell ../shared/tools/loopback-only true 2>/dev/null && echo ../shared/tools/loopback-only)
# The tests start hundreds of Python processes, so they keep bytecode even where the environment says not to.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(ISOLATED) $(BIN)/python -m pytest -q
KERNEL_TESTS := tests/cpu tests/models tests/sampling tests/parallel tests/vision tests/engine tests/dialects
WHOLE_OUTPUT := $(if $(filter output-sync,$(.FEATURES)),--output-sync=target)
# The oldest versions that the GPU runtime supports, in an environment of their own. scikit-learn is there
# because GPU machines often have it, and transformers then imports it.
OLDEST := .venv-oldest
OLDEST_PYTHON ?= python3.12
OLDEST_PACKAGES := 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*' scikit-learn pytest

.PHONY: serve install test test-kernels test-server test-slow test-gpu test-gpu-oldest test-inputs
.PHONY: test-image lint bench bench-gpu soak

serve: .venv/.runtime
	@exec $(BIN)/slotwise serve $(MODEL) $(ARGS)

install: .venv/.dev

.venv/.runtime: pyproject.toml
	scripts/install .venv -e .
	@touch $@

# Triton comes with PyTorch's CUDA build. Beside the CPU build it still interprets and compiles kernels.
.venv/.dev: pyproject.toml
	scripts/install .venv
	[ "$$(uname)" != Linux ] || $(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install --no-deps 'triton>=3.6,<3.10'
	@touch $@ .venv/.runtime

test-inputs: install
	scripts/install-test-tools
	$(BIN)/python scripts/fetch-test-models

# Two halves, side by side. Triton chooses its interpreter at import, so its tests have a process of their own.
test: test-inputs
	$(MAKE) --no-print-directory --keep-going --jobs 2 $(WHOLE_OUTPUT) test-kernels test-server

test-kernels:
	$(PYTEST) tests/gpu $(ARGS)
	$(PYTEST) $(KERNEL_TESTS) $(ARGS)

test-server:
	$(PYTEST) $(addprefix --ignore ,tests/gpu $(KERNEL_TESTS)) $(ARGS)

test-slow: test-inputs
	$(BIN)/python scripts/fetch-test-models --slow
	$(PYTEST) --ignore tests/gpu -m slow $(ARGS)
	$(PYTEST) tests/gpu -m slow $(ARGS)

test-image: test-inputs
	scripts/build-test-image cpu
	$(PYTEST) tests/image -m image $(ARGS)

test-gpu:
	$(GPU_PYTHON) -m pytest -q tests/gpu $(ARGS)

test-gpu-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q tests/gpu $(ARGS)

$(OLDEST)/.installed: Makefile
	@$(OLDEST_PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || \
		{ echo "This needs Python 3.12, and found none as $(OLDEST_PYTHON); name one with OLDEST_PYTHON=..." >&2; exit 1; }
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip --disable-pip-version-check install $(OLDEST_PACKAGES)
	@touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

soak: install
	$(ISOLATED) $(BIN)/python -m benchmarks.soak $(ARGS)
