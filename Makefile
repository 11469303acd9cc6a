# Each target builds the virtual environments that it needs, under .venv*/.
PYTHON ?= python3
# `make test UV=uv` installs with uv, which is several times quicker than pip.
INSTALL = $(if $(UV),$(UV) pip install --python $(@D),$(@D)/bin/pip install) --quiet --editable
INPUTS := setup.cfg setup.py $(wildcard backends/cpu/kernels/*)
PYTEST := -m pytest --numprocesses 2 --no-loadscope-reorder

.PHONY: demo test lint bench
.NOTPARALLEL:  # every editable install builds the C kernels in the same place

demo: .venv/installed
	.venv/bin/python examples/demo.py

# PaddleNLP and PaddleFormers need pins that exclude each other's.
test: .venv/installed .venv-paddlenlp/installed .venv-paddleformers/installed
	.venv/bin/python $(PYTEST)
	.venv-paddlenlp/bin/python $(PYTEST) tests/with_paddlenlp
	.venv-paddleformers/bin/python -m pytest tests/with_paddleformers

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/peers .venv-paddlenlp/installed
	.venv/bin/python benchmarks/run.py
	.venv/bin/python benchmarks/reshard.py
	.venv-paddlenlp/bin/python benchmarks/paddlenlp_step.py

.venv/installed: $(INPUTS)
	$(PYTHON) -m venv .venv
	$(INSTALL) ".[cpu,examples,test,lint]"
	touch $@

.venv/peers: .venv/installed
	.venv/bin/pip install --quiet --editable ".[bench]"
	touch $@

.venv-%/installed: $(INPUTS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) ".[$*,test]"
	touch $@
