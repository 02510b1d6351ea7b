# Every target makes .venv first, with the versions in constraints.txt.
# TORCH_INDEX=URL takes torch from another index, such as PyTorch's for XPU or ROCm. ARGS goes to the target's program.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The tests on the vendors' real software. Each script installs what it needs, outside the checkout.
ON_NULL_GPU := PYTHON=$(PYTHON) bash tests/stacks/cuda/run.sh python -m pytest \
	tests/stacks tests/backends/test_hardware.py tests/lm/test_attention.py
ON_ONECCL := PYTHON=$(PYTHON) bash tests/stacks/oneccl/run.sh $(BIN)/python -m pytest tests/stacks/oneccl

.PHONY: run test test-stacks test-slow test-cluster test-versions lint bench bench-gpu bench-stacks

run: $(VENV)/has-fp8
	$(BIN)/devkit pretrain $(ARGS)

test: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-stacks: $(VENV)/has-dev
	$(ON_NULL_GPU) -m 'cuda and not slow' --numprocesses $(JOBS) --dist loadfile $(ARGS)
	$(ON_ONECCL) $(ARGS)

test-slow: $(VENV)/has-dev
	$(BIN)/python -m pytest -m slow $(ARGS)
	$(ON_NULL_GPU) -m 'cuda and slow' $(ARGS)
	$(ON_ONECCL) -m slow $(ARGS)

test-cluster: $(VENV)/has-dev
	PYTHON=$(BIN)/python bash tests/cluster/run.sh $(ARGS)

test-versions:
	PYTHON=$(PYTHON) JOBS=$(JOBS) bash tests/versions.sh $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-gpu: $(VENV)/has-bench-gpu
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-stacks:
	PYTHON=$(PYTHON) bash tests/stacks/cuda/run.sh python -m pip install --quiet --disable-pip-version-check \
		$(shell grep '^torchtitan==' constraints.txt)
	PYTHONPATH=$(CURDIR)/benchmarks bash tests/stacks/cuda/run.sh python -m benchmarks.stacks.table $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(INSTALL) --editable '.[$*]'
	@touch $@
