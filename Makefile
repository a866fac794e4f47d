PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

EVERYTHING := $(VENV)/.has-cpu,check,dask,examples,bench,test

.PHONY: demo test lint bench

demo: $(VENV)/.has-cpu
	$(BIN)/python examples/quick_start.py

test: $(EVERYTHING)
	$(BIN)/python -m pytest

lint: $(EVERYTHING) $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(EVERYTHING)
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stem lists the extras to install.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
