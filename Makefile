PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Berth without the tools of development, which is all that the demo needs.
RUNNABLE := .venv/.runnable
TOOLS := .tools/bin
# GOGC saves Kubernetes a fifth of its CPU time.
PYTEST := OPENBLAS_NUM_THREADS=1 GOGC=400 $(BIN)/pytest
# In the order of the folders, so that the tests of real clusters run together and the quick ones come last.
# Four at once, since they spend much of their time waiting.
TOGETHER := --numprocesses 4 --dist loadfile --no-loadscope-reorder
# Tests start thousands of processes, and without cached bytecode each would compile Berth again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup tools torch releases test test-unit test-deploy lint lint-protos stubs manifests demo bench chaos fuzz soak

setup: $(READY)

$(RUNNABLE): pyproject.toml
	@echo "# Installing Berth and its libraries in .venv. This happens once; the demo follows."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --disable-pip-version-check --editable .
	@touch $@

$(READY): pyproject.toml
	@echo "# Installing Berth and the tools for testing it in .venv. This can take a minute or two."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# Programs that some checks need, from conda-forge, and with Node.js also an OpenID Connect provider and an
# accessibility checker.
tools: .tools/.ready $(if $(shell command -v npm),.tools/oidc-provider/.ready .tools/axe-core/.ready)

.tools/%/.ready: tools/%/package.json tools/%/package-lock.json .tools/.ready
	mkdir -p $(@D)
	cp tools/$*/package*.json $(@D)
	cd $(@D) && npm ci --prefer-offline --no-audit --no-fund
	touch $@

.tools/.ready: tools/conda-packages.txt
	rm -rf .tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --channel conda-forge --file $<
	touch $@

# Compose 2, since later ones build only through a buildx that states its version, which conda-forge's does not.
.tools/compose/bin/docker-compose: | tools
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/compose" --channel conda-forge docker-compose=2.40

# PyTorch, for the tests of torchrun. It is large, so it stays out of Berth's own environment.
torch: .torch/.ready

.torch/.ready:
	$(PYTHON) -m venv .torch
	.torch/bin/python -m pip install --quiet --no-compile torch==2.13.0
	touch $@

# The released commits, each in an environment of its own, for the compatibility tests.
releases:
	PYTHON="$(PYTHON)" tools/install_releases.sh

# The chaos runs come last and alone: their two dozen processes, if starved, would do little but time out.
test: $(READY) releases
	$(PYTEST) $(TOGETHER) --ignore tests/faults/test_chaos.py
	$(PYTEST) --numprocesses 2 tests/faults/test_chaos.py

# The quick tests. The ledger's run on SQLite only; `make test` runs them on PostgreSQL too.
test-unit: $(READY)
	$(PYTEST) $(TOGETHER) tests/unit -k 'not postgres'

# Needs root and podman. DEPLOY_CACHE=DIR keeps the base image between runs.
test-deploy: $(READY) tools .tools/compose/bin/docker-compose
	tools/fetch_docker.sh
	PATH="$(CURDIR)/.tools/compose/bin:$$PATH" $(BIN)/pytest tests/deploy/check_containers.py tests/deploy/check_helm.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/generate_stubs.py --check

lint-protos: tools
	$(TOOLS)/buf lint protos
	PATH="$(CURDIR)/$(TOOLS):$$PATH" tools/check_breaking.sh

stubs: $(READY)
	$(BIN)/python tools/generate_stubs.py

manifests: $(READY) tools
	$(BIN)/python tools/generate_manifests.py

demo: $(or $(wildcard $(READY)),$(RUNNABLE))
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/python -m tests.benchmarks $(BENCH)

chaos: $(READY) tools releases
	$(BIN)/python -m tests.faults.chaos $(CHAOS)

.venv/.fuzz: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[dev,fuzz]'
	touch $@

fuzz: .venv/.fuzz
	$(BIN)/python -m tests.fuzz $(FUZZ)

soak: $(READY)
	$(BIN)/python -m tests.soak $(SOAK)
