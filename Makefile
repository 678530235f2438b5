# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# The torch release that the tests run on. The package itself takes 2.11 and newer.
TORCH ?= torch==2.13.0
# A Python of 3.12 or newer, for ArviZ 1.x.
NEW_PYTHON ?= python3.12
# The folder of real data sets, for the benchmarks that use it.
DATA ?=
BIN := $(VENV)/bin

.PHONY: demo test test-new docs gpu benchmark package

demo: $(VENV)/.runtime
	$(BIN)/python -m pyro_rbm

test: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-new:
	$(MAKE) test PYTHON=$(NEW_PYTHON) VENV=.venv-new

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict

gpu: $(VENV)/.with-test
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make gpu needs a CUDA device, and torch finds none.')"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.speed --device cuda $(DATA)

benchmark: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.speed $(DATA)

package: $(VENV)/.runtime
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

$(VENV)/.runtime: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.runtime
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
