PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# An existing .venv determines the interpreter; PYTHON is used only to create one.
is_supported = $(shell $(1) -c 'import sys; print(sys.version_info >= (3, 15))' 2>/dev/null)
ifneq ($(wildcard .venv/pyvenv.cfg),)
ifneq ($(call is_supported,$(BIN)/python),True)
$(error Spanledger needs Python 3.15 or later, which .venv does not have: remove .venv and run make again)
endif
else ifneq ($(call is_supported,$(PYTHON)),True)
$(error Spanledger needs Python 3.15 or later, and $(PYTHON) is older or missing: install it and run make PYTHON=python3.15)
endif

.PHONY: setup demo test lint bench docs constraints

setup: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Spanledger into .venv; the first time takes a minute or two."
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Spanledger and its test tools into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.product

demo: .venv/.product
	$(BIN)/spanledger demo

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks

# Regenerates the API reference from the operations.
docs: .venv/.product
	$(BIN)/python -m spanledger_server.api.reference > .venv/api-reference.md
	mv .venv/api-reference.md docs/api-reference.md

# Pins what is installed now.
constraints: setup
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt
