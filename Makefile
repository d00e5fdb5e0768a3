PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-fast test-oldest lint lint-page wheel-check reproduction pictures bench gpu-check

demo: .venv/installed
	$(BIN)/glorot demo

test: .venv/installed-dev .venv/installed-optional
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The parts that a new statistic or rule can break, without processes, compilers or a browser.
FAST_TESTS := --numprocesses auto --maxprocesses 4 --dist worksteal -m "not slow" \
	tests/test_architecture.py tests/statistics tests/measure/test_probe.py tests/diagnosis \
	tests/monitoring/test_tracking.py tests/monitoring/test_watch.py tests/observe tests/watching tests/integrations

test-fast: .venv/installed-dev
	$(BIN)/pytest $(FAST_TESTS)

# Old libraries warn of one another, so only our own kind of warning is an error here.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -o filterwarnings=error::RuntimeWarning $(FAST_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Only this needs Node.
lint-page:
	npx --yes @biomejs/biome@2.6.11 check

wheel-check:
	PYTHON=$(PYTHON) scripts/check_wheel.sh

# It runs what results/glorot lacks, and then writes the figures and the tables of the page.
reproduction: .venv/installed-dev
	$(BIN)/glorot reproduce glorot --budget laptop --out results/glorot $(ARGS)
	$(BIN)/python scripts/make_reproduction_page.py

pictures: .venv/installed-dev
	$(BIN)/python scripts/make_pictures.py

# glibc otherwise returns freed memory at random, and one run pays for page faults that another does not.
bench: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: export MALLOC_MMAP_THRESHOLD_ = 33554432
bench: export MALLOC_ARENA_MAX = 1
bench: .venv/installed-peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu

# torch goes first and alone, or another package would pull in whichever is newest.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

# transformers behaves differently once it can import these, so they get folders of their own.
.venv/installed-optional: .venv/installed-dev
	$(PIP) --upgrade --no-deps --target .venv/optional \
		deepspeed bitsandbytes einops hjson msgpack ninja py-cpuinfo
	$(PIP) --upgrade --no-deps --target .venv/trainers \
		stable-baselines3 gymnasium farama-notifications cloudpickle trl peft torch-geometric \
		skorch tabulate pytorch-ignite pyro-ppl pyro-api opt-einsum
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	touch $@

.venv/installed-peers: .venv/installed
	$(PIP) --editable '.[peers]'
	touch $@
