PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench artifacts setup

run: setup
	$(BIN)/brownie run scripts/round.py

test: lint
	$(BIN)/brownie test
	$(BIN)/brownie test tests/contracts --network ganache

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	node_modules/.bin/solhint --disc --noPoster --max-warnings 0 'contracts/**/*.sol'

bench: setup .venv-flower/installed
	$(BIN)/python benchmarks/compare.py .venv-flower/bin/python $(SIZES)

# Run after changing a contract: the package ships them compiled.
artifacts: setup
	$(BIN)/python tools/artifacts.py

setup: .venv/ready

.venv/ready: .venv/installed node_modules/installed
	$(BIN)/python tools/warm_up.py
	$(BIN)/brownie compile
	touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fl-chain needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

node_modules/installed: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@

# Flower's pins conflict with brownie's.
.venv-flower/installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet flwr==1.42.0
	touch $@
