PYTHON ?= python3
BIN := .venv/bin
FOLDERS := api base tracing memory streams kernels scheduler testing

# A strict editable install links each file, so it is repeated when the set of files changes.
FILES := $(shell (find $(FOLDERS) -type f -not -path '*/__pycache__/*' | sort; cat pyproject.toml) \
	| cksum | cut -d' ' -f1)
LINKED := build/linked-$(FILES)

.PHONY: install demo serve test check bench gpu clean

install: $(LINKED)

demo: $(LINKED)
	$(BIN)/millstream demo $(ARGS)

serve: $(LINKED) .venv/extra-serve
	$(BIN)/python examples/serve_embeddings.py $(ARGS)

test: $(LINKED) .venv/extra-test
	$(BIN)/pytest $(ARGS)

check: $(LINKED) .venv/extra-test .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p millstream
	$(BIN)/lint-imports --no-logo

bench: $(LINKED) .venv/extra-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu: $(LINKED) .venv/extra-test
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	$(BIN)/pytest -k "cuda or serving_example" $(ARGS)
	$(BIN)/python benchmarks/run.py pytorch

clean:
	rm -rf .venv build *.egg-info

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
