# Every target makes .venv first, with the versions in constraints.txt.
# TORCH_INDEX=URL takes torch from another index, such as PyTorch's for XPU or ROCm. ARGS goes to the target's program.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-slow test-cluster test-versions lint bench bench-gpu

run: $(VENV)/has-fp8
	$(BIN)/devkit pretrain $(ARGS)

test: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-slow: $(VENV)/has-dev
	$(BIN)/python -m pytest -m slow $(ARGS)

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(INSTALL) --editable '.[$*]'
	@touch $@
