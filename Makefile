PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/fedens run

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 tests/isolated $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	tests/isolated $(BIN)/python -m benchmarks.rounds $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-%: .venv/.installed
	$(PIP) --editable ".[$*]"
	touch $@
