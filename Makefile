PYTHON ?= python3
BIN := .venv/bin
# A checkout that has its venv uses it. A GPU host without one uses its own torch.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
TWO_RANKS := --nproc-per-node 2 --master-addr 127.0.0.1
# Each worker starts ranks of its own, so two are enough to fill a small machine.
PYTEST := -q --numprocesses 2 --dist worksteal

.PHONY: demo test test-newest test-oldest soak lint docs bench bench-all gpu-check offline-deps

demo: .venv/runtime
	$(BIN)/evtrain demo $(ARGS)

test: .venv/development
	$(BIN)/pytest $(PYTEST) $(ARGS)

test-newest: .venv-newest/development
	.venv-newest/bin/pytest $(PYTEST) $(ARGS)

test-oldest: .venv-oldest/development
	.venv-oldest/bin/pytest $(PYTEST) $(ARGS)

soak: .venv/development
	$(BIN)/pytest -q -m soak $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/documentation
	$(BIN)/mkdocs build

bench: .venv/benchmarks
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-all: bench
	$(BIN)/torchrun $(TWO_RANKS) -m benchmarks.peers mlp
	$(BIN)/torchrun $(TWO_RANKS) -m benchmarks.sharding
	$(BIN)/torchrun $(TWO_RANKS) -m benchmarks.mixed_memory
	$(BIN)/torchrun $(TWO_RANKS) -m benchmarks.tensor_parallel
	$(BIN)/python -m benchmarks.finetuning
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.inputs
	$(BIN)/python -m benchmarks.width

gpu-check:
	$(GPU_PYTHON) scripts/offline.py run scripts/gpu_check.py $(ARGS)

offline-deps: .venv/development
	$(BIN)/python scripts/offline.py fetch

# torch goes first and alone, so that no other package chooses its version.
.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/development: .venv/runtime
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

.venv/documentation: .venv/runtime
	$(BIN)/pip install -q -c constraints.txt -e ".[docs]"
	touch $@

.venv/benchmarks: .venv/development
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	touch $@

# These take several GB. Delete .venv-newest to look for a newer torch.
# Only they get timm: its torchvision cannot be imported beside a CPU build of torch.
.venv-newest/development: TORCH := torch
.venv-oldest/development: TORCH := "torch==2.11.*"
.venv-newest/development .venv-oldest/development: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q uv
	$(@D)/bin/uv pip install -q --python $(@D) --upgrade-package torch $(TORCH) torchvision
	$(@D)/bin/uv pip install -q --python $(@D) -e ".[dev]" timm
	touch $@
