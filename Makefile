# Each target builds the virtual environments that it needs, under .venv*/.
PYTHON ?= python3
# `make test UV=uv` installs with uv, which is several times quicker than pip.
INSTALL = $(if $(UV),$(UV) pip install --python $(@D),$(@D)/bin/pip install) --quiet --editable
# The kernels are built in the checkout, once, for .venv. With no compiler an install leaves them be.
INSTALL_BESIDE = CC=false $(INSTALL)
BARE_VENV = $(PYTHON) -m venv $(if $(UV),--without-pip) $(@D)
INPUTS := setup.cfg setup.py $(wildcard backends/cpu/kernels/*)
PYTEST = -m pytest $(PYTEST_OPTIONS)
ON_THREE_WORKERS = $(PYTEST) --numprocesses 3
# Or each of some hundred ranks would compile Paddle's Python files again.
unexport PYTHONDONTWRITEBYTECODE
OTHER_TESTS := test-paddlenlp test-paddleformers test-judges test-oldest
OLDEST_PADDLE := 3.2.2
# The emulator must be compiled again for that Paddle, which is left to test-all.
BUT_THE_NPU := $(if $(filter --exhaustive,$(PYTEST_OPTIONS)),, and not -npu)
ON_OLDEST := tests/paddle_internals tests/project/test_public_api.py tests/layers tests/integrations \
	tests/training/test_life_of_a_step.py tests/checkpoint/test_checkpoint_load.py \
	tests/training/test_fused_step.py tests/decoding/test_replay.py tests/quantization/test_quantize.py \
	-k "(paddle_internals or integrations or not (ranks1 or ranks3 or ranks4))$(BUT_THE_NPU)"

EVERYDAY := tests/paddle_internals/test_one_process.py tests/project/test_public_api.py tests/layers \
	tests/ops tests/mpu tests/patching tests/checkpoint/test_checkpoint_load.py \
	tests/lora/test_lora.py tests/plan/test_plans.py \
	-k "not (ranks1 or ranks3 or ranks4 or npu)"
DOCS_EXTRA := import configparser as c; p = c.ConfigParser(); p.read("setup.cfg"); \
	print(p["options.extras_require"]["docs"])

.PHONY: demo environments test test-all test-core $(OTHER_TESTS) quick lint docs devices site bench
ifndef INSTALLED
.NOTPARALLEL:  # every editable install writes its metadata in the same place
endif

demo: .venv/installed
	.venv/bin/python examples/demo.py

# PaddleNLP and PaddleFormers need pins that exclude each other's.
environments: .venv/installed .venv-oldest/installed .venv-paddlenlp/installed \
	.venv-paddleformers/installed .venv-judges/installed

# The smaller environments run two at a time beside the main one, so that no core idles at the end.
test: environments
	.venv/bin/vendor-layers explain --emulate npu > /dev/null  # or each worker would compile it
	$(MAKE) INSTALLED=yes --jobs 3 --keep-going --output-sync test-core $(OTHER_TESTS)

test-all:
	$(MAKE) test PYTEST_OPTIONS=--exhaustive

test-core: .venv/installed
	.venv/bin/python $(ON_THREE_WORKERS)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST) $(ON_OLDEST)

test-paddlenlp test-paddleformers test-judges: test-%: .venv-%/installed
	.venv-$*/bin/python $(PYTEST) tests/with_$*

quick: .venv/installed
	.venv/bin/python $(ON_THREE_WORKERS) $(EVERYDAY)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/installed
	.venv/bin/python docs/operations_table.py
	$(MAKE) site

# The table of what each device can do, from runs on the emulator.
devices: .venv/installed
	.venv/bin/python docs/devices_table.py

# It fails on a broken link or an undocumented public name. ruff lays out the signatures.
site: .venv-docs/installed
	PATH="$(CURDIR)/.venv-docs/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

bench: .venv/peers .venv-paddlenlp/installed
	.venv/bin/python benchmarks/run.py
	.venv/bin/python benchmarks/whole_model.py
	if grep -q avx512f /proc/cpuinfo; then \
		$(MAKE) .venv/llama-avx2 && .venv/bin/python benchmarks/whole_model.py --avx2; fi
	.venv/bin/python benchmarks/meshes.py
	.venv/bin/python benchmarks/sharding.py
	.venv/bin/python benchmarks/finetuning.py
	.venv/bin/python benchmarks/memory_estimate.py
	.venv/bin/python benchmarks/reshard.py
	.venv-paddlenlp/bin/python benchmarks/paddlenlp_step.py

.venv/installed: $(INPUTS)
	$(PYTHON) -m venv .venv
	$(INSTALL) ".[cpu,models,test,lint]"
	touch $@

# Without these flags, GCC 12 builds a llama.cpp that dies of an illegal instruction on AMX.
.venv/peers: .venv/installed
	CXXFLAGS="-fno-tree-dse -fno-dse" .venv/bin/pip install --quiet --editable ".[bench,llama-cpp]"
	touch $@

.venv/llama-avx2: .venv/peers
	CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON" .venv/bin/pip install \
		--quiet --no-deps --no-cache-dir --upgrade --target $@ llama-cpp-python

.venv-oldest/installed: .venv/installed
	$(BARE_VENV)
	$(INSTALL_BESIDE) ".[cpu,test]" paddlepaddle==$(OLDEST_PADDLE)
	touch $@

# The extra alone, without the package: the site only reads its source.
.venv-docs/installed: setup.cfg
	$(BARE_VENV)
	$(PYTHON) -c '$(DOCS_EXTRA)' > $(@D)/requirements.txt
	$(filter-out --editable,$(INSTALL)) -r $(@D)/requirements.txt
	touch $@

# PyTorch comes through pip, whose configuration may point to the much smaller CPU build.
.venv-judges/installed: .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(shell grep -m1 -o 'torch==.*' setup.cfg)
	$(INSTALL_BESIDE) ".[cpu,models,judges,test]"
	touch $@

.venv-%/installed: .venv/installed
	$(BARE_VENV)
	$(INSTALL_BESIDE) ".[$*,test]"
	touch $@
