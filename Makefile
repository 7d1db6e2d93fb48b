PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: lab test lint env restamp stale regenerate results notebooks

lab: $(INSTALLED)  ## Open JupyterLab on the first notebook. LAB_ARGS go to Jupyter.
	$(BIN)/workbench lab --dir notebooks $(LAB_ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
	$(BIN)/pytest --nbval notebooks/ $(NBVAL_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

env: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,ray]'
	touch $@

# The rest rewrite files that are committed. CONTRIBUTING.md says when to run each.

restamp stale regenerate: $(INSTALLED)
	$(BIN)/python -m scripts.stamps $@ $(ARGS)
	$(BIN)/python -m scripts.refresh_notebooks sources

results: $(INSTALLED)
	$(BIN)/python -m scripts.record_results
	$(BIN)/python -m scripts.write_figures
	$(BIN)/python -m scripts.draw_headline
	$(BIN)/python -m scripts.record_moe_sweep
	$(BIN)/python -m scripts.record_measurements

notebooks: $(INSTALLED)
	$(BIN)/python -m scripts.refresh_notebooks execute
	$(BIN)/python -m scripts.refresh_notebooks pictures
