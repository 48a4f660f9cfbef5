# Empty, so that ARGS, a config file or SLOTWISE_MODEL can name the model. The command has the default.
MODEL ?=
ARGS ?=
BIN := .venv/bin
# The GPU targets also run where nothing can be installed, on the machine's own Python.
GPU_PYTHON = PYTHONPATH=.:kernels $(if $(wildcard .venv/.dev),$(BIN)/python,python3)
# Tests run in a network namespace that holds only loopback, where one can be made.
ISOLATED = $(shell ../shared/tools/loopback-only true 2>/dev/null && echo ../shared/tools/loopback-only)
PYTEST = OMP_NUM_THREADS=1 $(ISOLATED) $(BIN)/python -m pytest -q
KERNEL_TESTS := tests/cpu tests/models tests/sampling
WHOLE_OUTPUT := $(if $(filter output-sync,$(.FEATURES)),--output-sync=target)

.PHONY: serve install test test-kernels test-server test-slow test-gpu test-inputs lint bench bench-gpu soak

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
	$(PYTEST) --ignore tests/gpu -m slow $(ARGS)

test-gpu:
	$(GPU_PYTHON) -m pytest -q tests/gpu $(ARGS)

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
