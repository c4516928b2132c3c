PYTHON ?= python3
BIN := .venv/bin
PINS := 'torch==2.13.0' 'nvidia-cuda-nvrtc==13.0.*'

.PHONY: run test lint

run: .venv/.run
	$(BIN)/warploom gemm

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 8

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install $(PINS) -e '.[nvidia,amd]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install $(PINS) -e '.[dev]'
	touch $@ .venv/.run
