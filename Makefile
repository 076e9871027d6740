# Every target sets up what it needs in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo device-report test test-all test-compilers lint docs bench

demo: $(VENV)/has-examples
	$(BIN)/python examples/dqn.py

# This uses the JAX that you installed for your device, and then needs no network. Only where there
# is no JAX at all does it set up one, for the CPU.
DEVICE_PYTHON = $(shell $(PYTHON) -c 'import jax' 2>/dev/null && echo $(PYTHON))
device-report:
	$(if $(DEVICE_PYTHON),,$(MAKE) $(VENV)/has-examples $(VENV)/has-test)
	$(or $(DEVICE_PYTHON),$(BIN)/python) -m benchmarks.device_report

# Work stealing keeps neighbouring tests, which share compiled programs, in one worker.
# The workers and their subprocesses need Python's bytecode cache, or each compiles JAX's source.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test: $(VENV)/has-examples $(VENV)/has-test
	$(PYTEST) -m 'not long' $(PYTEST_ARGS)

test-all: $(VENV)/has-examples $(VENV)/has-notebooks $(VENV)/has-oracle $(VENV)/has-test
	$(PYTEST) $(PYTEST_ARGS)

# A compiler without its device makes JAX complain at every start, so these get their own environment.
COMPILERS ?= compile-gpu
test-compilers: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-compilers
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)-compilers/bin/python \
		--editable '.[test,examples,$(COMPILERS)]'
	JAX_PLATFORMS=cpu XLA_FLAGS= $(VENV)-compilers/bin/python -m pytest -q -n auto --maxprocesses 8 \
		tests/accelerators $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.actors
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.datasets
	$(BIN)/python -m benchmarks.lerobot
	$(BIN)/python -m benchmarks.storage

# uv installs JAX and the rest in seconds, where pip takes minutes.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@
