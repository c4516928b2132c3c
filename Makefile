PYTHON ?= python3
BIN := .venv/bin
PINS := 'torch==2.13.0' 'nvidia-cuda-nvrtc==13.0.*'

.PHONY: run test test-vllm lint

run: .venv/.run
	$(BIN)/warploom gemm

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 8

test-vllm: .venv-vllm/.ready
	.venv-vllm/bin/pytest tests/serving/in_vllm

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

# vLLM's own requirements would bring gigabytes for a GPU, which its tests here do without.
.venv-vllm/.ready: pyproject.toml tests/serving/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --no-compile $(PINS) -r tests/serving/requirements.txt -e '.[nvidia]'
	.venv-vllm/bin/pip install --no-compile --no-deps vllm==0.36.0 xgrammar==0.2.9
	touch $@
