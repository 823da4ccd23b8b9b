PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = >&2 checks/install.sh $(PYTHON) $(@D)
SOURCES := pyproject.toml setup.py $(wildcard src/otel_opscope/core/native/*.[ch] src/otel_opscope/ops/*/*.c src/otel_opscope/engines/*/native/*.[ch])

PYTEST := $(BIN)/python -m pytest --quiet
PROGRAM_TESTS := tests/attach tests/cli tests/compatibility tests/stack
FAST_TESTS := $(addprefix tests/,core data ops export formats compatibility report/test_*.py report/cause report/diff \
	engines/test_costs.py engines/test_roles.py engines/test_tokens.py test_api.py test_results.py test_docs.py)

OLDEST ?= 3.10
NEWEST ?= 3.15

.PHONY: test-fast test-programs test-library
.PHONY: help demo stack test lint bench bench-gpu dashboards screenshot
.PHONY: sanitize fuzz test-install test-versions test-vllm test-sglang test-families test-llama

help:
	@echo "make demo           run a real model, and show where its time goes (ARGS='--batch 4')"
	@echo "make stack          run the Collector, Prometheus, Alertmanager and Jaeger without Docker"
	@echo "make test           run the tests in two processes (some, in one: ARGS='tests/core')"
	@echo "make test-fast      run the quick tests, in about a minute"
	@echo "make lint           run ruff, mypy and the import contracts"
	@echo "make bench          measure each speed target against its peer (some: ARGS='timers')"
	@echo "make bench-gpu      run the GPU tests and benchmark, without the network"
	@echo "make dashboards     write grafana/dashboards from grafana/generate"
	@echo "make screenshot     redraw docs/page.png from a real run"
	@echo "make sanitize       test the C recorder under AddressSanitizer and UBSan"
	@echo "make fuzz           fuzz each reader"
	@echo "make test-install   install a wheel, an sdist and a git URL, and run the demo from each"
	@echo "make test-versions  test the oldest and newest Python and libraries"
	@echo "make test-vllm      test a live vLLM on the CPU: the newest release, and 0.35"
	@echo "make test-sglang    test a live SGLang on the CPU"
	@echo "make test-llama     test the oldest and newest llama.cpp, its Python bindings and a real model"
	@echo "make test-families  check FLOPs against torch's counter, for many families of models"

demo: $(VENV)/.demo
	@$(BIN)/opscope demo $(ARGS)

test: $(VENV)/.dev
	@# Tests start hundreds of programs, which would each compile us where Python writes no bytecode.
	@$(BIN)/python -m compileall -q src
	$(if $(ARGS),$(PYTEST) $(ARGS),@$(MAKE) --no-print-directory --jobs=2 test-programs test-library)
	@# It stages a shortage of cores, so it runs alone.
	$(if $(ARGS),,$(PYTEST) tests/test_tutorial.py)

# Two halves that take about as long as each other. Only the first uses fixed ports.
test-programs: $(VENV)/.dev
	$(PYTEST) $(PROGRAM_TESTS)
	OPSCOPE_RECORDER=python $(PYTEST) tests/core tests/engines

test-library: $(VENV)/.dev
	$(PYTEST) $(addprefix --ignore=,$(PROGRAM_TESTS) tests/test_tutorial.py)

test-fast: $(VENV)/.dev
	$(PYTEST) $(FAST_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	@$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

stack: $(VENV)/.dev
	@$(BIN)/python -m collector.local $(ARGS)

dashboards: $(VENV)/.dev
	$(BIN)/python -m grafana.generate $(ARGS)

screenshot: $(VENV)/.dev
	$(BIN)/python -m docs.screenshot

sanitize: $(VENV)/.dev
	checks/sanitize.sh $(BIN)/python $(ARGS)

fuzz: $(VENV)/.dev
	@checks/install.sh $(PYTHON) $(VENV) atheris
	$(BIN)/python -m fuzz $(ARGS)

test-install: $(VENV)/.dev
	$(BIN)/python -m pytest checks/test_install.py $(ARGS)

test-versions: $(VENV)/.dev
	PATH=$(abspath $(BIN)):$$PATH checks/versions.sh oldest $(OLDEST) $(ARGS)
	PATH=$(abspath $(BIN)):$$PATH checks/versions.sh newest $(NEWEST) $(ARGS)

test-llama: $(VENV)/.dev
	checks/llama_cpp.sh $(BIN)/python test $(ARGS)

test-families: $(VENV)/.families
	$(BIN)/python -m pytest checks/families -o pythonpath=checks/families $(ARGS)

test-vllm: .venv-vllm/.ready .venv-vllm-oldest/.ready
	.venv-vllm/bin/python -m pytest tests/vllm_graphs
	.venv-vllm/bin/python -m pytest tests/vllm $(ARGS)
	.venv-vllm-oldest/bin/python -m pytest tests/vllm_graphs
	.venv-vllm-oldest/bin/python -m pytest tests/vllm $(ARGS)

.venv-vllm/.ready: VLLM = vllm
.venv-vllm-oldest/.ready: VLLM = vllm==0.35.*
.venv-vllm/.ready .venv-vllm-oldest/.ready: $(SOURCES)
	$(INSTALL) --upgrade '$(VLLM)' pytest pytest-timeout --editable .
	@touch $@

test-sglang: .venv-sglang/.ready
	.venv-sglang/bin/python -m pytest tests/sglang $(ARGS)

# SGLang's own pins are of CUDA kernels, so it comes without them.
.venv-sglang/.ready: $(SOURCES) tests/sglang/requirements.txt
	$(INSTALL) --requirement tests/sglang/requirements.txt --editable .
	$(INSTALL) --no-deps sglang==1.0.1
	@touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.families: $(SOURCES)
	@echo "Installing into $(VENV). The first time, this downloads torch." >&2
	@$(INSTALL) --editable '.[$(subst .,,$(@F))]'
	@# The tests' oracle for PGO files. Its own pins would downgrade click, so it comes without them.
	@test $(@F) != .dev || $(INSTALL) --no-deps machine-dialect==0.1.0a2 rfc3986==2.0.0
	@touch $@
