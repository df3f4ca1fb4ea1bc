PYTHON ?= python3
BIN := .venv/bin
# A checkout that has its venv uses it. A GPU host without one uses its own torch.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test soak lint bench gpu-check offline-deps

demo: .venv/runtime
	$(BIN)/evtrain demo $(ARGS)

test: .venv/development
	$(BIN)/pytest -q $(ARGS)

soak: .venv/development
	$(BIN)/pytest -q -m soak $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/runtime
	$(BIN)/python -m benchmarks.overhead $(ARGS)

gpu-check:
	$(GPU_PYTHON) scripts/offline.py run -m pytest -q -m "device and not hub" $(ARGS)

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
