# Needs only Python 3.11 or later. Everything is installed inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
SYNC := $(UV) sync --locked --inexact --compile-bytecode --python $(PYTHON)
INSTALL := $(SYNC) --no-dev --extra acp --extra documents --extra matrix --extra otel --extra sso
# Large packages that only `make test-all` and `make lint` need.
HEAVY := av axe-playwright-python ctranslate2 fastembed faster-whisper gguf grpcio grpcio-tools \
	hf-xet mypy onnxruntime playwright rocketmq-python-client ruff tokenizers xllamacpp
# The programs from npm that `make test-all` runs.
NODE := .tools/node
NODE_PACKAGES := oidc-provider@9.16.1 @agentclientprotocol/claude-agent-acp@0.117.1 \
	@agentclientprotocol/codex-acp@2.13.0 @openai/codex@0.172.0
# The Matrix server that `make test-all` runs. It is under the AGPL, and only the tests use it.
SYNAPSE := .tools/synapse
SYNAPSE_PACKAGE := matrix-synapse==1.163.0
# Tests spend much of their time waiting, so there are more workers than a small machine has cores.
WORKERS ?= 4
# With bytecode on disk, each worker and each child process starts sooner.
PYTEST := PYTHONDONTWRITEBYTECODE= .venv/bin/pytest -n $(WORKERS) --dist worksteal

.PHONY: run test test-all lint install dev node-packages synapse

run: install
	@SAYSO_PRINT_LOGIN=1 .venv/bin/sayso serve

# The tests that are quick and need no system package.
test: $(UV)
	$(SYNC) --quiet --all-extras $(addprefix --no-install-package ,$(HEAVY))
	$(PYTEST) -m "not extended" $(ARGS)

test-all: dev node-packages synapse
	$(PYTEST) $(ARGS)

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

# Without npm, the tests that need these are skipped.
node-packages:
	@[ "$$(cat $(NODE)/installed 2>/dev/null)" = "$(NODE_PACKAGES)" ] || ! command -v npm >/dev/null || { \
		mkdir -p $(NODE) && npm install --prefix $(NODE) --ignore-scripts --no-audit --no-fund \
		--loglevel=error $(NODE_PACKAGES) && echo "$(NODE_PACKAGES)" >$(NODE)/installed; }

synapse: $(UV)
	@[ "$$(cat $(SYNAPSE)/installed 2>/dev/null)" = "$(SYNAPSE_PACKAGE)" ] || { \
		$(UV) venv --quiet --clear --python $(PYTHON) $(SYNAPSE) && \
		$(UV) pip install --quiet --compile-bytecode --python $(SYNAPSE)/bin/python $(SYNAPSE_PACKAGE) && \
		echo "$(SYNAPSE_PACKAGE)" >$(SYNAPSE)/installed; }

$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sayso needs Python 3.11 or later. Name one: make run PYTHON=python3.12")'
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check uv
