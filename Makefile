# Every target makes the virtual environment that it needs, except the two for a GPU, which use PYTHON as it is.
PYTHON ?= python3
VENV ?= .venv
# The torch release that the tests run on. The package itself takes 2.11 and newer.
TORCH ?= torch==2.13.0
# A Python of 3.12 or newer, for ArviZ 1.x.
NEW_PYTHON ?= python3.12
# The folder of real data sets, for the benchmarks that use it.
DATA ?=
BIN := $(VENV)/bin

.PHONY: demo test test-avx2 test-new docs gpu gpu-long benchmark package

demo: $(VENV)/.runtime
	$(BIN)/python -m pyro_rbm

test: $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -rs

# As a processor without AVX-512 runs it: our kernels, torch's, MKL's and OpenBLAS's.
test-avx2:
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma ATEN_CPU_CAPABILITY=avx2 \
	MKL_ENABLE_INSTRUCTIONS=AVX2 OPENBLAS_CORETYPE=Haswell $(MAKE) test

test-new:
	$(MAKE) test PYTHON=$(NEW_PYTHON) VENV=.venv-new

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict

gpu:
	$(PYTHON) -m benchmarks.gpu $(DATA)

gpu-long:
	$(PYTHON) -m benchmarks.gpu --long $(DATA)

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
