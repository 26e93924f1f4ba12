PYTHON ?= python3
BIN := .venv/bin
# pip compiles nothing, as few modules are ever used; those must keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-anvil test-ganache lint chaos bench artifacts setup install

run: setup
	$(BIN)/brownie run scripts/round.py

# The linters and Ganache keep about a core busy each. Only the second compiles.
test: install
	$(MAKE) --jobs 2 lint test-ganache
	$(MAKE) test-anvil

# A worker for each core, with a thread each: torch's threads spin when they must share a core.
# Each holds torch and a chain, and more than four would only wait for the longest file.
WORKERS ?= logical --maxprocesses 4
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS)

test-quick: setup
	$(PYTEST) -m "not slow"

test-anvil: setup
	$(PYTEST)

test-ganache: setup
	OMP_NUM_THREADS=1 $(BIN)/brownie test tests/contracts/test_committing.py \
		tests/contracts/test_libraries.py tests/contracts/test_resolving.py --network ganache

chaos: setup
	$(BIN)/python -m tests.deployment.chaos $(or $(FAULTS),200) $(or $(SEED),0)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	node_modules/.bin/solhint --disc --noPoster --max-warnings 0 'contracts/**/*.sol'

bench: setup .venv-peers/installed
	$(BIN)/python benchmarks/compare.py .venv-peers/bin/python $(SIZES)

# Run after changing a contract: the package ships them compiled.
artifacts: setup
	$(BIN)/python tools/artifacts.py

setup: install .venv/compiled

install: .venv/warm node_modules/installed

.venv/compiled: .venv/installed node_modules/installed
	$(BIN)/brownie compile
	touch $@

.venv/warm: .venv/installed
	$(BIN)/python tools/warm_up.py
	touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fl-chain needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

node_modules/installed: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@

# Flower's pins conflict with brownie's.
.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet flwr==1.42.0 mpyc==0.11 gmpy2
	touch $@
