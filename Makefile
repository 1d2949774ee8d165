# Needs only Python 3.11 or later. Everything is installed inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
SYNC := $(UV) sync --locked --inexact --compile-bytecode --python $(PYTHON)
INSTALL := $(SYNC) --no-dev --extra documents --extra otel

.PHONY: run test lint install dev

run: install
	@SAYSO_PRINT_LOGIN=1 .venv/bin/sayso serve

test: dev
	.venv/bin/pytest -n 2 $(ARGS)

lint: dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The embedded model has no build for some systems, where a hosted model still works.
install: .venv/.installed
.venv/.installed: $(UV) pyproject.toml uv.lock
	$(INSTALL) --extra embedded || $(INSTALL)
	@touch $@

dev: $(UV)
	$(SYNC) --quiet --all-extras

$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sayso needs Python 3.11 or later. Name one: make run PYTHON=python3.12")'
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check uv
