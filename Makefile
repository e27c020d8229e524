PYTHON ?= python3
BIN := .venv/bin
FOLDERS := rewards retrievers tools envs policies evaluation trainers cli configs
LINKED := build/linked

.PHONY: install train test test-slow lint link wheel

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

wheel: install
	.ci/wheel

# Type checkers and editors can't see through setup.cfg's folder mapping, so show them a real tree.
link:
	rm -rf $(LINKED) && mkdir -p $(LINKED)/reflectgym
	ln -s $(abspath $(wildcard core/*.py) core/py.typed $(FOLDERS)) $(LINKED)/reflectgym/

lint: install link
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(LINKED) $(BIN)/mypy -p reflectgym
	PYTHONPATH=$(LINKED) $(BIN)/lint-imports
