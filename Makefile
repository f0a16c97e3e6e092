PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test package benchmark gpu constraints

run: .venv/installed
	$(BIN)/flatstep train $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/zensical build --strict

test: check
	$(BIN)/pytest -q -rfEs -n auto --maxprocesses 4 $(ARGS)

package: .venv/installed-dev
	$(UV) build --quiet --clear --python $(BIN)/python
	.ci/package

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu: .venv/installed-dev
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist load tests/contract tests/experiments -k cuda
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist load tests/engine tests/methods --device cuda
	$(BIN)/python -m benchmarks.speed gpu $(ARGS)

constraints: $(UV)
	$(UV) pip compile --quiet --python $(BIN)/python --upgrade --extra dev --no-annotate \
		--custom-compile-command 'make constraints' pyproject.toml --output-file constraints.txt

$(UV):
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(UV)
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
