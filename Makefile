PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
SEED ?= 1
JOBS ?= 2
SWEEP := PYTHONPATH=tests $(BIN)/python -m sweep

.PHONY: demo build test lint format wheel test-wheel conformance sweep sweep-sample \
	sweep-planted replay fuzz bench surface check-macos

demo: build
	$(BIN)/python examples/main_job.py

$(VENV)/.created:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(PIP) --group $*
	touch $@

# A running executable cannot be overwritten, so the old one is removed first.
$(VENV)/.built: pyproject.toml $(RUST_SOURCES) $(VENV)/.created
	rm -f python/runward/runward-runner python/runward/_native*.so
	$(PIP) --editable .
	touch $@

build: $(VENV)/.built

test: build $(VENV)/.group-test
	cargo test --locked --quiet --package runward-core
	$(BIN)/pytest

lint: build $(VENV)/.group-test $(VENV)/.group-lint
	cargo fmt --check
	PYO3_PYTHON=$(BIN)/python cargo clippy --locked --quiet --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/.group-lint
	cargo fmt
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

wheel: $(VENV)/.group-release
	rm -rf dist
	$(BIN)/maturin build --quiet --release --interpreter $(BIN)/python --out dist
	$(BIN)/maturin sdist --out dist

# The suite against the wheel in dist/, installed for $(PYTHON).
test-wheel:
	rm -rf target/wheel-venv
	$(PYTHON) -m venv target/wheel-venv
	target/wheel-venv/bin/python -m pip install --quiet 'pip>=25.1'
	target/wheel-venv/bin/python -m pip install --quiet --group test dist/*.whl
	target/wheel-venv/bin/pytest

conformance: build $(VENV)/.group-test
	cd tests/conformance && npm ci --ignore-scripts --no-audit --no-fund
	$(BIN)/pytest tests/conformance

sweep: build
	$(SWEEP) --jobs $(JOBS) --seed $(SEED) --pairs 600 --report target/sweep.tsv

sweep-sample: build
	$(SWEEP) --jobs $(JOBS) --seed $(SEED) --sample 1000 --pairs 100 --report target/sweep.tsv

sweep-planted: build
	$(SWEEP).planted

replay: build
	$(SWEEP) --replay '$(CASE)'

fuzz: build $(VENV)/.group-test
	PROPTEST_CASES=5000 cargo test --locked --quiet --package runward-core fuzz
	HYPOTHESIS_PROFILE=long $(BIN)/pytest --timeout 900 tests/targets/ssh/test_protocol.py

bench: build $(VENV)/.group-test $(VENV)/.group-bench
	$(BIN)/pytest benches --benchmark-quiet --figures docs/performance.json
	$(BIN)/python benches/report.py

surface: build $(VENV)/.group-test
	PYTHONPATH=tests $(BIN)/python -m compatibility.surface

check-macos:
	PYO3_NO_PYTHON=1 cargo check --locked --quiet --workspace --target aarch64-apple-darwin
