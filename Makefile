PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LAYOUT ?= pp=2

.PHONY: train test sweep lint benchmark

train: $(VENV)/.installed
	$(BIN)/accelerate launch --config_file configs/accelerate/one_node.yaml recipes/llama.py --parallel_config $(LAYOUT) $(FLAGS)

test: $(VENV)/.installed
	$(BIN)/pytest -q

sweep: $(VENV)/.installed
	$(BIN)/pytest -q -m "sweep or pretrained"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/pipeline.py

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@
