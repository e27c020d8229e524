PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

.PHONY: install train test test-slow test-integrations test-gpu lint docs wheel

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

train: install
	$(BIN)/python train.py env=toolworld env.tools=5 profile=cpu

test: install
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: install
	$(BIN)/pytest -q -n 2 -m slow

test-integrations: install
	.ci/integration $(BIN)/python skyrl skyrl_gym
	.ci/integration $(BIN)/python gem gem
	.ci/integration $(BIN)/python openenv openenv
	$(BIN)/uv pip compile --quiet -p $(BIN)/python -c constraints.txt --extra vllm setup.cfg | grep '^vllm=='

# DEVICE=cpu rehearses these tests.
test-gpu: install
	REFLECTGYM_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -q tests/gpu

docs: install
	$(BIN)/python docs/scripts/generate.py
	$(BIN)/mkdocs build --strict

wheel: install
	.ci/wheel

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p reflectgym
	$(BIN)/lint-imports
