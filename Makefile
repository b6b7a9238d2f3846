# Every target sets up what it needs in .venv and .tools. Only test-lab needs root.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
OLDER_RAYS := .tools/ray-2.47.1-minimal/.done .tools/ray-2.47.1-default/.done
GRAFANA_DATA := $(if $(shell command -v npm),.tools/grafana-data/.done)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin
export RAY_USAGE_STATS_ENABLED := 0
# The tests start hundreds of interpreters, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-extended test-newest test-pythons test-slow test-cuda test-lab test-libraries lint bench generate setup clean

demo: .venv/.product
	@exec $(BIN)/ray-memory-exporter demo $(ARGS)

# tests/conftest.py makes the groups, and orders them.
IN_PARALLEL := --dist loadgroup --no-loadscope-reorder

test: setup
	$(BIN)/pytest -n 4 $(IN_PARALLEL)

test-extended: setup
	$(BIN)/pytest -n 3 $(IN_PARALLEL) -m 'extended and not slow'

# `make test` has the oldest servers that the rules support. This has those of Debian's testing suite.
test-newest: setup
	scripts/fetch-tools.sh --newest prometheus promtool prometheus-alertmanager victoria-metrics
	PATH="$(CURDIR)/.tools/newest/bin:$$PATH" $(BIN)/pytest -m 'not gpu' tests/rules \
		tests/bundle/test_alertmanager.py tests/dashboards/test_figures.py tests/test_end_to_end.py

# The agent runs on the job's Python. These are the oldest and the newest that Ray has wheels for.
test-pythons: .venv/.dev .tools/python-3.9/.done .tools/python-3.14/.done
	for version in 3.9 3.14; do AGENT_PYTHON=$(CURDIR)/.tools/python-$$version/bin/python \
		$(BIN)/pytest -m 'not gpu and not libraries' \
		tests/agent tests/why/test_why.py || exit; done

test-slow: setup
	$(BIN)/pytest -m '(slow or extended) and not gpu'

test-cuda: .venv/.dev .tools/cuda/stand-in/libnvidia-ml.so.1
	$(BIN)/pytest -n 2 -m gpu tests/gpu tests/dashboards

test-lab: .venv/.dev
	lab/run.sh $(ARGS)

test-libraries: .venv/.dev .tools/workloads/.done
	$(BIN)/pytest -m libraries

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases dashboards/generator

bench: .venv/.dev
	scripts/fetch-tools.sh prometheus-process-exporter mtail
	$(BIN)/python -m benchmarks.cost $(ARGS)

generate: .venv/.dev
	$(BIN)/python scripts/alert_files.py
	$(BIN)/python -m dashboards.generator
	$(BIN)/python deploy/helm/generate.py
	$(BIN)/python scripts/doc_tables.py

setup: .venv/.dev $(OLDER_RAYS) $(GRAFANA_DATA)
	scripts/fetch-tools.sh prometheus prometheus-alertmanager
	scripts/fetch-kubernetes-tools.sh

# Debian's Python may come without ensurepip; the system's pip can then fill the environment.
$(BIN)/pip:
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv \
		&& $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; }
	$(PIP) install --quiet 'pip>=22.3'

.venv/.product: pyproject.toml requirements/ray-newest.txt | $(BIN)/pip
	$(PIP) install --quiet --editable '.[ray,auth]' --requirement requirements/ray-newest.txt
	@touch $@

.venv/.dev: requirements/dev.txt .venv/.product
	$(PIP) install --quiet --requirement $<
	@touch $@

.tools/python-%/.done: requirements/python-%.txt
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

.tools/%/.done: requirements/%.txt | $(BIN)/pip
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(PIP) --python $(@D)/bin/python install --quiet --requirement $<
	@touch $@

.tools/cuda/stand-in/libnvidia-ml.so.1: $(wildcard harness/cuda_stand_in/*) .tools/cuda/.done
	harness/cuda_stand_in/build .tools/cuda/bin/python $(@D)

.tools/grafana-data/.done:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) \
		@grafana/data@12.4 jsdom@24 react@18 react-dom@18
	@touch $@

clean:
	rm -rf .venv .tools
