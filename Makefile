# make run              the whole sweep on a synthetic sample
# make run DATA=path    the same on your photos, in this directory; PRESET and BUDGET set the effort
# make install          only install; TORCH_BACKEND=cpu or cu126 selects another build of torch
# make test             the tests
# make test-unit        only the unit tests, which start no server
# make test-slow        the team stack and the studies' long runs; not in `make test`
# make test-accuracy    the tests that measure results on the public datasets; not in `make test`
# make s3-server        SeaweedFS, through micromamba; the tests of S3 skip without it
# make compose          docker-compose, likewise; the tests of infra/ skip without it
# make optimized-python conda-forge's Python, likewise; CI uses it, since pyenv's default build is slower
# make lint             ruff, mypy and the import rules
# make lock             refresh requirements.lock after a change to pyproject.toml

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
UV := .venv/uv/bin/uv
UV_VERSION := 0.14.0
PRESET ?= quick
# On two cores, the third worker computes while another waits for a server or a timeout.
TEST_WORKERS ?= 3
COMPILE_BYTECODE ?= --compile-bytecode
# .venv/installed holds the name of the installed backend, so later commands need not repeat it.
INSTALLED_BACKEND := $(or $(shell cat .venv/installed 2>/dev/null),pypi)
override TORCH_BACKEND := $(or $(TORCH_BACKEND),$(INSTALLED_BACKEND))
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
SAMPLE := workspaces/synthetic-sample
# The recipe reads it as a shell variable, so that any directory name stays text.
export DATA

.PHONY: run test test-unit test-slow test-accuracy s3-server compose optimized-python lint lock install

run: install
ifdef DATA
	"$(BIN)/plantlab" sweep --data "$$DATA" --preset $(PRESET) $(if $(BUDGET),--budget $(BUDGET))
else
	"$(BIN)/plantlab" init $(SAMPLE)
	"$(BIN)/plantlab" data synthesize $(SAMPLE)/photos
	PLANTLAB_WORKSPACE=$(SAMPLE) "$(BIN)/plantlab" sweep --preset debug
	@echo "To browse these runs: source .venv/bin/activate && cd $(SAMPLE) && plantlab up"
endif

test: install
	"$(BIN)/python" -m compileall -q plantmodels tasks flows plantlab
	"$(BIN)/pytest" --numprocesses $(TEST_WORKERS) --dist loadgroup --no-loadscope-reorder \
		-m "not accuracy and not slow"

test-slow: install
	"$(BIN)/pytest" --numprocesses 2 --dist loadgroup -m slow

test-accuracy: install
	"$(BIN)/pytest" -m accuracy

test-unit: install
	"$(BIN)/pytest" --numprocesses 2 --dist loadgroup tests/unit

s3-server:
	test -x .venv/s3/bin/weed || $(CONDA) "$(CURDIR)/.venv/s3" seaweedfs=4.18

compose:
	test -x .venv/compose/bin/docker-compose || $(CONDA) "$(CURDIR)/.venv/compose" docker-compose=5

optimized-python:
	test -x .venv/python/bin/python3 || $(CONDA) "$(CURDIR)/.venv/python" python=3.11

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-annotate \
		--custom-compile-command "make lock" --extra team --group dev pyproject.toml \
		-o requirements.lock

install: .venv/installed

# uv installs in a fraction of pip's time. It has its own directory, which `uv pip sync` does not clear.
$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "plantlab needs Python 3.11 or newer; pass one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --target .venv/uv uv==$(UV_VERSION)

ifneq ($(TORCH_BACKEND),$(INSTALLED_BACKEND))
.PHONY: .venv/installed
# To uv, any build of torch satisfies its version's pin.
REINSTALL := --reinstall-package torch --reinstall-package torchvision
endif

.venv/installed: requirements.lock pyproject.toml | $(UV)
ifeq ($(TORCH_BACKEND),pypi)
	$(UV) pip sync --python .venv $(COMPILE_BYTECODE) $(REINSTALL) requirements.lock
else
	"$(BIN)/python" infra/relax_torch_pins.py <requirements.lock >.venv/constraints.txt
	$(UV) pip install --python .venv $(COMPILE_BYTECODE) $(REINSTALL) --exact \
		--torch-backend $(TORCH_BACKEND) --upgrade-package torch --upgrade-package torchvision \
		--requirements pyproject.toml --extra team --group dev --constraints .venv/constraints.txt
endif
	$(UV) pip install --quiet --python .venv --no-deps --editable .
	echo $(TORCH_BACKEND) >$@
