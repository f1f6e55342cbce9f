PYTHON ?= python3
BIN := .venv/bin
FREE := $(CURDIR)/build/free-threaded
FOLDERS := api base tracing memory streams kernels scheduler testing

ENGINE_TESTS := tests/streams tests/memory tests/api/test_build.py tests/tracing/test_stalls.py \
	$(wildcard tests/kernels/test_*.py) tests/kernels/collectives tests/kernels/graphs \
	$(filter-out %_mpi.py %_over_torch.py,$(wildcard tests/scheduler/test_*.py))
# What is slow and the same in every build, and the settings that have no threads of their own.
# Without the GIL, each explored run scans the whole heap, so long searches are among them.
ENGINE_TESTS += -k 'not (many_kills or dask or mpi- or over_torch or pytorchs_devices \
	or trio-sim or asyncio-sim or uvloop or in_every_order or no_schedule or any_schedule \
	or explorer_finds)'
# Those of the explorer's suites that have threads, or patch the interpreter. They run in a process
# of their own, whose heap is small.
EXPLORER_TESTS := $(patsubst %,tests/testing/test_%.py, \
	clocks executors exploring interrupts outside_threads sets stored_threads threads)
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4

# A strict editable install links each file, so it is repeated only when the set of files changes,
# or the native core.
NATIVE := $(sort $(shell find $(FOLDERS) -name '*.pyx' -o -name '*.px[di]' -o -name '*.h'))
FILES := $(shell (find $(FOLDERS) -type f -not -path '*/__pycache__/*' | sort; \
	cat pyproject.toml setup.py $(NATIVE)) | cksum | cut -d' ' -f1)
LINKED := build/linked-$(FILES)

.PHONY: install demo serve test test-free-threaded check bench wheels gpu clean
.PHONY: free-threaded

install: $(LINKED)

demo: $(LINKED)
	$(BIN)/millstream demo $(ARGS)

serve: $(LINKED) .venv/extra-serve
	$(BIN)/python examples/serve_embeddings.py $(ARGS)

test: $(LINKED) .venv/extra-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-free-threaded: free-threaded
	$(FREE)/bin/python $(PYTEST) $(ENGINE_TESTS) $(ARGS)
	$(FREE)/bin/python $(PYTEST) $(EXPLORER_TESTS) $(ARGS)

check: $(LINKED) .venv/extra-test .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p millstream
	$(BIN)/mypy tests/typing/program.py
	$(BIN)/lint-imports --no-logo

bench: $(LINKED) .venv/extra-bench $(if $(shell command -v micromamba),free-threaded)
	$(BIN)/python benchmarks/run.py $(ARGS)

# What a machine with a GPU is unlikely to have. Its own PyTorch and NumPy are used as they are.
GPU := build/gpu
GPU_SUITES := tests/streams tests/memory tests/kernels tests/scheduler tests/tracing/test_recording.py \
	tests/examples/test_data_parallel_pytorch.py
GPU_TESTS := anyio hypothesis ml-dtypes psutil pytest pytest-timeout pytest-trio

wheels: $(BIN)/pip
	$(BIN)/pip download --quiet --dest wheels . cython setuptools $(GPU_TESTS)

gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	$(PYTHON) -m venv --without-pip $(GPU)
	$(PYTHON) -c "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\n')" \
		> "$$(echo $(GPU)/lib/*/site-packages)/own.pth"
	$(GPU)/bin/python -m pip install --quiet $(if $(WHEELS),--no-index --find-links $(WHEELS)) . $(GPU_TESTS)
	$(GPU)/bin/python -m pytest -k "cuda or serving_example or data_parallel" $(GPU_SUITES) $(ARGS)
	$(GPU)/bin/python benchmarks/run.py pytorch

clean:
	rm -rf .venv build *.egg-info

# Installs leave bytecode for the first import to write. Without it each process starts slowly.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(BIN)/pip install --quiet --no-compile --config-settings editable_mode=strict --editable

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	rm -f build/linked-*

$(LINKED): $(BIN)/pip
	$(INSTALL) .
	rm -f build/linked-*
	touch $@

.venv/extra-%: pyproject.toml | $(LINKED)
	$(INSTALL) '.[$*]'
	touch $@

$(FREE)/bin/pip:
	micromamba create --quiet --yes --prefix $(FREE) -c conda-forge python-freethreading=3.14 pip

# From an sdist, which shows that it has all that compiling needs.
free-threaded: $(FREE)/bin/pip
	$(FREE)/bin/pip install --quiet build
	rm -rf build/sdist
	$(FREE)/bin/python -m build --quiet --sdist --outdir build/sdist
	$(FREE)/bin/pip uninstall --quiet --yes millstream
	$(FREE)/bin/pip install --quiet "$$(ls build/sdist/*.tar.gz)[test-engine]"
