# Each target installs what it needs into .venv. Name another interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

# The release of PyTorch that the tests run against. Its CPU build serves all but the GPU tests.
TEST_TORCH ?= torch==2.13.0

.PHONY: run test lint format clean

# Timing needs PyTorch's CUDA build. With no GPU the tuner predicts, on the plain install.
run: $(VENV)/.plain
	@if nvidia-smi -L >/dev/null 2>&1; then $(INSTALL) --editable '.[torch]'; fi
	$(BIN)/warploom tune examples/workload.csv -o out

test: $(VENV)/.development
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.development
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) out .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Warploom needs Python 3.11 or later.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(INSTALL) '$(TEST_TORCH)' --editable '.[cluster,dev]'
	@touch $@ $(VENV)/.plain
