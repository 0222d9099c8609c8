PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet -c constraints.txt

.PHONY: demo test lint bench messages

demo: .venv/.demo
	$(BIN)/stepstats record --force -o runs/demo examples/train_transformer.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	for benchmark in benchmarks/[a-z]*.py; do $(BIN)/python $$benchmark || exit 1; done

messages: .venv/.dev
	$(BIN)/python scripts/generate_messages.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs only PyTorch.
.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[torch]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[torch,onnx,jax,dev]"
	touch $@ .venv/.demo
