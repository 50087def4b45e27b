PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/upturn demo --model HuggingFaceTB/SmolLM3-3B

test: .venv/.installed-dev .venv/base/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[local]'
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The install with no extra, as a user gets it, for tests/test_base_install.py.
.venv/base/.installed: pyproject.toml $(shell find src -type f ! -name '*.pyc') | $(BIN)/pip
	$(PYTHON) -m venv --without-pip .venv/base
	$(BIN)/pip --python .venv/base/bin/python install --quiet .
	touch $@
