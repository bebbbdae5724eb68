PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LAYOUT ?= pp=2
ENVS ?= .venvs
# Ranks often wait for each other, so a second worker finds a third of two cores free.
PYTEST := pytest -q --numprocesses 2 --dist worksteal

.PHONY: train test sweep lint docs benchmark models two-hosts launches test-install test-versions test-oldest test-newest

train: $(VENV)/.installed
	$(BIN)/accelerate launch --config_file configs/accelerate/one_node.yaml recipes/llama.py --parallel_config $(LAYOUT) $(FLAGS)

test: $(VENV)/.installed
	$(BIN)/$(PYTEST)

sweep: $(VENV)/.installed
	$(BIN)/$(PYTEST) -m "sweep or pretrained"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(ENVS)/docs/.installed
	$(ENVS)/docs/bin/mkdocs build

benchmark: $(VENV)/.installed
	$(BIN)/python benchmarks/counts.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/steady.py
	$(BIN)/python benchmarks/planner.py
	$(BIN)/python benchmarks/published.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/saving.py
	$(BIN)/python benchmarks/metering.py
	$(BIN)/python benchmarks/qlora.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/hybrid.py
	$(BIN)/python benchmarks/pipeline.py
	$(BIN)/python benchmarks/own_loss.py
	$(BIN)/python benchmarks/post_training.py
	$(BIN)/python benchmarks/optimizer_state.py
	$(BIN)/python benchmarks/mlp_tiles.py

models: $(VENV)/.installed
	$(BIN)/python tools/sweep_models.py

two-hosts: $(VENV)/.installed
	$(BIN)/python tools/two_hosts.py

launches: $(VENV)/.installed
	$(BIN)/python tools/launches.py $(FLAGS)

test-install:
	PYTHON=$(PYTHON) tests/packaging/check_install.sh

test-versions: test-oldest test-newest

# The lower bounds of pyproject.toml, each as an exact version.
test-oldest: VERSIONS = $(shell $(PYTHON) tests/packaging/lower_bounds.py)
test-newest: VERSIONS = --upgrade torch transformers accelerate datasets
test-oldest test-newest: test-%:
	test -d $(ENVS)/$* || $(PYTHON) -m venv $(ENVS)/$*
	$(ENVS)/$*/bin/pip install --quiet $(VERSIONS) --editable ".[test]"
	$(ENVS)/$*/bin/pip freeze | grep -E '^(torch|transformers|accelerate)=='
	$(ENVS)/$*/bin/$(PYTEST) $(FLAGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@

# Only the `docs` extra, without the package's own dependencies: the site is built without torch.
$(ENVS)/docs/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt \
		$$($(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["docs"])')
	touch $@
