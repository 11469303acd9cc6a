# Each target builds the virtual environment that it needs, under .venv*/.
PYTHON ?= python3
BIN := .venv/bin
INPUTS := setup.cfg setup.py $(wildcard backends/cpu/kernels/*)

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: $(INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cpu,examples,test,lint]"
	touch $@
