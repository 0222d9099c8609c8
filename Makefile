PYTHON ?= python3
BIN := .venv/bin
# Compiling all of the runtimes' modules takes minutes, so Python is left to compile those it uses.
INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow test-all test-versions lint bench messages web

demo: .venv/.demo
	$(BIN)/stepstats record --force -o runs/demo examples/train_transformer.py
	$(BIN)/stepstats report --force -o runs/demo.html runs/demo

test: .venv/.dev
	$(PYTEST) -m "not (slow or exhaustive)"

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 -m "not (slow or exhaustive or torch or tensorflow or jax or onnx or browser)"

# These three need micromamba, and keep the environments that they make in .environments_cache.
test-slow: .venv/.dev
	$(PYTEST) -m "slow and not exhaustive"

test-all: .venv/.dev
	$(PYTEST)

test-versions: .venv/.dev
	$(BIN)/pytest -v --all-versions tests/capture/test_old_environments.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	for benchmark in benchmarks/[a-z]*.py; do $(BIN)/python $$benchmark || exit 1; done

messages: .venv/.dev
	$(BIN)/python scripts/generate_messages.py

# The one target that needs Node. Its output is committed.
web:
	cd web && npm ci --no-audit --no-fund && npm run check && npm run build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs only PyTorch.
.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[torch]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[torch,onnx,jax,dev]"
	touch $@ .venv/.demo
