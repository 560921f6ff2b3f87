PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch and transformers are the baselines of the benchmarks, and oracles in some tests, which skip without them.
TORCH ?= torch==2.13.0
# Installed without their own requirements, which would replace that PyTorch.
PEERS := pyhessian curvlinops-for-pytorch backpack-for-pytorch einconv einops linear_operator tqdm unfoldNd

.PHONY: demo test test-slow test-paper test-oldest lint docs figures figures-li2018 figures-distilgpt2 bench torch

demo: $(VENV)/.installed
	$(BIN)/lossland run quickstart

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not paper"

test-slow: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 -m slow

test-paper: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 -m paper

# Every smoke preset on the oldest releases that pyproject.toml allows. Give it a VENV of its own.
test-oldest: | $(BIN)/python
	sed -n 's/^    "\([a-z0-9-]*\)\(\[.*\]\)\{0,1\}>=\(.*\)",$$/\1==\3/p' pyproject.toml > $(VENV)/oldest.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/oldest.txt --editable . hypothesis pytest
	$(BIN)/pytest -p no:warnings tests/test_experiments.py::test_run_all_smoke tests/data tests/plot/test_plots.py tests/plot/test_paper.py -k "not notebook"

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python -m tools.api_pages

# Li et al.'s nets, with CIFAR-10 under the flag that is given.
reference = $(if $(LOSSLAND_REFERENCE_DATA),--checkpoints "$(LOSSLAND_REFERENCE_DATA)/li2018" \
	$(1) "$(LOSSLAND_REFERENCE_DATA)/cifar10/cifar10_10k.npz")

figures: $(VENV)/.installed
	$(BIN)/lossland run all --out figures --overwrite $(call reference,--li-data) --skip li2018

figures-li2018: $(VENV)/.installed
	$(BIN)/lossland run li2018 --out results --overwrite $(call reference,--data)
	cp results/li2018.png results/li2018-2.png results/li2018.txt results/li2018.json results/li2018.nc figures/

figures-distilgpt2: $(VENV)/.installed-language
	$(BIN)/python examples/distilgpt2.py
	cp results/distilgpt2.png results/distilgpt2.nc figures/

bench: torch
	$(BIN)/pip install --quiet --no-deps $(PEERS)
	$(BIN)/python -m benchmarks $(BENCH)

torch: $(VENV)/.installed
	$(BIN)/pip install --quiet "$(TORCH)" transformers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
