PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
WHEELS ?= $(foreach cpu,x86_64 aarch64,$(cpu)-unknown-linux-gnu $(cpu)-unknown-linux-musl)
NATIVE_WHEEL := dist/*-manylinux*_$(shell uname -m).whl
WHEEL_BIN := target/wheel-venv/bin
SEED ?= 1
JOBS ?= 2
SWEEP := PYTHONPATH=tests $(BIN)/python -m sweep
GENERATE := PYTHONPATH=scripts $(BIN)/python -m generate

# The soak and a Ray cluster each fill a small machine, so they run alone, after the rest.
HEAVY := tests/soak tests/targets/ray
define suite
	$(1)/pytest --numprocesses $(JOBS) --dist loadfile $(HEAVY:%=--ignore %)
	$(1)/pytest $(HEAVY)
endef

.PHONY: demo build test lint format generate wheel install-wheel test-wheel test-upgrade \
	test-portable test-machines test-hosts conformance sweep sweep-sample sweep-planted replay fuzz bench \
	bench-brief surface check-macos

demo: build
	$(BIN)/python examples/crashing_stack.py

$(VENV)/.created:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(PIP) --group $*
	touch $@

# A running executable cannot be overwritten, so the old one is removed first.
$(VENV)/.built: pyproject.toml $(RUST_SOURCES) $(VENV)/.created
	rm -f python/runward/runward-runner python/runward/runward-proxy python/runward/_native*.so
	$(PIP) --editable .
	touch $@

build: $(VENV)/.built

test: build $(VENV)/.group-test
	cargo test --locked --quiet --package runward-core
	$(call suite,$(BIN))

# The tests that need nothing of Linux's own.
test-portable: build $(VENV)/.group-test
	$(BIN)/pytest tests/portable

lint: build $(VENV)/.group-test $(VENV)/.group-lint
	cargo fmt --check
	PYO3_PYTHON=$(BIN)/python cargo clippy --locked --quiet --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(GENERATE) --check

format: $(VENV)/.group-lint
	cargo fmt
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

# The typed keywords, the async API and the reference pages.
generate: build $(VENV)/.group-lint
	$(GENERATE)

wheel: $(VENV)/.group-release
	rm -rf dist LICENSE-THIRD-PARTY
	$(BIN)/maturin sdist --out dist
	rustup target add $(sort $(WHEELS) $(WHEELS:-gnu=-musl))
	$(BIN)/python scripts/licences.py > LICENSE-THIRD-PARTY
	set -e; for target in $(WHEELS); do \
		case $$target in *-gnu) tag=manylinux_2_17;; *) tag=musllinux_1_2;; esac; \
		PATH="$(BIN):$$PATH" RUNWARD_PORTABLE=1 maturin build --quiet --release --zig \
			--target $$target --compatibility $$tag --out dist; \
	done
	rm LICENSE-THIRD-PARTY

# The suite against this machine's manylinux wheel in dist/, installed for $(PYTHON).
test-wheel: install-wheel
	$(call suite,$(WHEEL_BIN))

install-wheel:
	$(PYTHON) -m venv --clear target/wheel-venv
	$(WHEEL_BIN)/python -m pip install --quiet 'pip>=25.1'
	$(WHEEL_BIN)/python -m pip install --quiet --group test $(NATIVE_WHEEL)

target/release-0.2:
	rm -rf $@-source && mkdir -p $@-source
	git archive 35b509f | tar -x -C $@-source
	$(PIP) --no-deps --target $@ ./$@-source

# Takes over live work from the last release, which it builds from the history.
test-upgrade: build $(VENV)/.group-test target/release-0.2
	RUNWARD_LAST_RELEASE=$(abspath target/release-0.2) $(BIN)/pytest tests/compatibility/test_live_upgrade.py

# The manylinux wheels in dist/ on other kernels, on Arm, and across power cuts. It needs Debian 12
# with qemu-system-x86, qemu-system-arm, cpio and e2fsprogs. ONLY selects tests, as pytest's -k does.
test-machines: build $(VENV)/.group-test
	$(BIN)/pytest --capture=no --verbose tests/machines -k '$(ONLY)'

# Real agent hosts contact outside addresses, so they get a network namespace with only loopback.
test-hosts: build $(VENV)/.group-test
	cd tests/hosts && npm ci
	env -i PATH="$$PATH" unshare --net $$(test $$(id -u) = 0 || echo --map-root-user) \
		sh -c 'ip link set lo up && exec $(BIN)/pytest --numprocesses 3 --timeout 180 tests/hosts'

conformance: build $(VENV)/.group-test
	cd tests/conformance && npm ci --ignore-scripts --no-audit --no-fund
	$(BIN)/pytest tests/conformance

sweep: build $(VENV)/.group-test
	$(BIN)/pytest tests/sweep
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

bench: install-wheel
	$(WHEEL_BIN)/python -m pip install --quiet --group bench
	rm -f docs/performance.json
	$(WHEEL_BIN)/pytest benches --benchmark-quiet --figures docs/performance.json
	$(WHEEL_BIN)/python benches/report.py

bench-brief: build $(VENV)/.group-test
	$(BIN)/pytest --quiet --brief benches/test_spawn.py::test_spawn benches/test_stop.py::test_kill \
		benches/test_batch.py::test_against_xargs_and_the_floor

surface: build $(VENV)/.group-test
	PYTHONPATH=tests $(BIN)/python -m compatibility.surface

check-macos:
	PYO3_NO_PYTHON=1 cargo check --locked --quiet --workspace --target aarch64-apple-darwin
