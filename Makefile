PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: run test lint test-packaging figures benchmarks profiles notebooks

run: .venv/base
	$(BIN)/cascade run

test: .venv/development
	$(BIN)/pytest

figures: .venv/base
	$(BIN)/cascade figures

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-packaging: .venv/development
	$(BIN)/pytest -m packaging tests/test_packaging.py

benchmarks: .venv/base
	$(BIN)/python benchmarks/full_trace.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/responsiveness.py
	$(BIN)/python benchmarks/figures.py

profiles: .venv/development
	$(BIN)/python -m cascade.profiles.aiconfigurator

# Run the notebooks again, and save the outputs that `make test` compares with.
notebooks: .venv/development
	TQDM_DISABLE=1 PATH="$(CURDIR)/$(BIN):$$PATH" jupyter nbconvert --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb notebooks/figures/*.ipynb

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Cascade needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml requirements.txt | .venv/pyvenv.cfg
	$(INSTALL) --requirement requirements.txt --editable .
	@touch $@

.venv/development: .venv/base requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@
