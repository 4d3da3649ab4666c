PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint versions reference

demo: .venv/installed
	$(BIN)/python -m domainbed_fair.scripts.sweep launch
	$(BIN)/collect_results --input_dir results/quickstart --html results/quickstart/report.html

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

versions: .venv/installed-dev
	$(BIN)/python tests/record_versions.py $(if $(RELEASED),--released $(RELEASED))

reference: .venv/installed-dev
	$(BIN)/python tests/write_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
