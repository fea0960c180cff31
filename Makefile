PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test lint speed

demo: install
	$(BIN)/harness-gym train examples/demo.toml

install: .venv/.installed

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: install
	for script in tests/speed/[!_]*.py; do $(BIN)/python $$script || exit; done

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "harness-gym needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[dev]'
	touch $@
