PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint versions reference tables gpu-check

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

# Each part goes on after a failure, so that the report names them all.
gpu-check: .venv/installed-dev
	$(BIN)/python -c "import torch; print('PyTorch', torch.__version__, 'on', torch.cuda.get_device_name())" > gpu-report.txt
	-$(BIN)/pytest -n 2 -q --tb=short tests/test_gpu.py >> gpu-report.txt 2>&1
	-$(BIN)/domainbed-fair benchmark --device cuda --only sweep tables images precision \
		--algorithms ERM MMD FEDORA FCR >> gpu-report.txt 2>&1
	cat gpu-report.txt

versions: .venv/installed-dev
	$(BIN)/python tests/record_versions.py $(if $(RELEASED),--released $(RELEASED))

reference: .venv/installed-dev
	$(BIN)/python tests/write_reference.py

tables: .venv/installed
	$(BIN)/python -m sweep_scripts.tables

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
