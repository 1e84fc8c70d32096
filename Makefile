PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench gpu

run: .venv/cli-installed
	$(BIN)/crossent train

# Spinning OpenMP threads would take the cores from the other test processes.
test: .venv/dev-installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev-installed
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/family.py
	$(BIN)/python benchmarks/linear.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/transformers_step.py
	$(BIN)/python benchmarks/resources.py

gpu: .venv/dev-installed
	PYTHON=$(BIN)/python scripts/check_gpu.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/cli-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[cli]"
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
