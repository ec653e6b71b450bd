PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

.PHONY: build test lint format

$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group test --group lint
	touch $@

# A running executable cannot be overwritten, so the old one is removed first.
$(VENV)/.built: $(VENV)/.tools $(RUST_SOURCES)
	rm -f python/runward/runward-runner python/runward/_native*.so
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

build: $(VENV)/.built

test: build
	cargo test --locked --quiet --package runward-core
	$(BIN)/pytest

lint: build
	cargo fmt --check
	PYO3_PYTHON=$(BIN)/python cargo clippy --locked --quiet --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/.tools
	cargo fmt
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
