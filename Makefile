PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c $(CONSTRAINTS)
PYTEST_ARGS ?=
QUICK_TESTS ?= tests/unit tests/smoke
# Tests of one file share a server, so each file stays in one process.
IN_PARALLEL := --numprocesses=2 --dist=loadfile
OTHER_TESTS := $(addprefix --ignore=,$(QUICK_TESTS))

# Without bytecode, every server and worker that a test starts compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-frontends test-gpu gpu-pack test-slow bench lint format

demo: $(VENV)/.base
	$(BIN)/clearspan demo

test: $(VENV)/.test
	$(BIN)/pytest $(IN_PARALLEL) $(QUICK_TESTS) $(PYTEST_ARGS)

# The second run happens even if the first fails, so that one go shows every failure.
test-all: $(VENV)/.dev
	$(BIN)/pytest $(OTHER_TESTS) -m 'not slow and not serial' $(IN_PARALLEL) $(PYTEST_ARGS); \
	status=$$?; \
	$(BIN)/pytest $(OTHER_TESTS) -m 'not slow and serial' $(PYTEST_ARGS) && exit $$status

# These suites start the server that SERVER_CMD names.
FRONTEND_TESTS ?= tests/conformance tests/chaos tests/e2e/limits tests/drills
test-frontends: $(VENV)/.dev
	SERVER_CMD='$(abspath $(BIN))/clearspan serve --frontends 2' \
		$(BIN)/pytest $(FRONTEND_TESTS) $(PYTEST_ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu $(PYTEST_ARGS)

# This is for a GPU host with no network. docs/tested.md says how to run from it.
gpu-pack: | $(BIN)/python
	$(BIN)/python .ci/offline.py pack

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

# Each of these exits 1 if it misses its target.
BENCHMARKS ?= race frontends latency embeddings padding branches shared_weights rivals observability footprint many_models growth history profiling false_alarms console llm_streams tuning
bench: $(VENV)/.dev
	@$(BIN)/python examples/embeddings/download.py >/dev/null
	@missed=; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; \
	done; test -z "$$missed" || { echo "missed:$$missed"; exit 1; }

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --exit-zero --quiet
	$(BIN)/ruff format

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "clearspan needs Python 3.11 or later: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing clearspan into $(VENV)"
	@$(INSTALL) -e .
	@touch $@

$(VENV)/.test: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing clearspan and its test tools into $(VENV)"
	@$(INSTALL) -e '.[test]'
	@touch $@ $(VENV)/.base

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	@echo "Installing clearspan and all its development tools into $(VENV)"
	@$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.test $(VENV)/.base
