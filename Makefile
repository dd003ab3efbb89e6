PYTHON ?= python3
# Where the tools are. On a host that has them already: make test-gpu RUN="python3 -m"
RUN ?= .venv/bin/python -m
PROTO_OUT ?= .
INSTALLED := $(if $(findstring .venv/,$(RUN)),.venv/installed)

.PHONY: install demo test lint test-gpu test-multi-gpu test-recovery test-cluster test-deploy test-long soak test-vllm test-vllm-short test-vllm-gpu test-install bench bench-vllm bench-vllm-gpu bench-workers bench-workers-gpu proto docs

install: $(INSTALLED)

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable '.[engine,bench,dev]'
	touch $@

demo: install
	$(RUN) disagg demo

test: install
	$(RUN) pytest -n 3 --dist loadgroup $(PYTEST_FLAGS)

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) tests.imports --no-cache

test-gpu: install
	$(RUN) pytest --device cuda -m 'gpu and not vllm and not alone' -n 8 --dist loadgroup $(PYTEST_FLAGS)
	$(RUN) pytest --device cuda -m 'gpu and alone' $(PYTEST_FLAGS)

test-multi-gpu: install
	$(RUN) pytest --multi-gpu --dtype bfloat16 -rs -m workers -n 6 $(PYTEST_FLAGS)

test-recovery: install
	$(RUN) pytest -n 2 -m cluster tests/integration/test_recovery.py $(PYTEST_FLAGS)

test-cluster: install
	$(RUN) pytest -m cluster -rs $(PYTEST_FLAGS)

test-deploy: install
	tests/deploy/install-tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(RUN) pytest -m deploy -rs $(PYTEST_FLAGS)

test-long: install
	$(RUN) pytest -n 2 -m long $(PYTEST_FLAGS)

soak: install
	$(RUN) pytest -s -m soak $(PYTEST_FLAGS)

.venv-vllm/installed: pyproject.toml deploy/constraints-vllm.txt
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	deploy/install-vllm .venv-vllm/bin/python nixl vllm-router --editable .
	touch $@

test-vllm: install .venv-vllm/installed
	$(RUN) pytest -m vllm -rsx $(PYTEST_FLAGS)

test-vllm-short: install .venv-vllm/installed
	$(RUN) pytest -m vllm tests/vllm/test_short.py tests/vllm/test_refusals.py $(PYTEST_FLAGS)

# These three run the vLLM of their own environment: make test-vllm-gpu RUN="python3 -m"
test-vllm-gpu: install
	$(RUN) pytest --device cuda -m 'gpu and vllm' -n 8 --dist loadgroup -rs tests/vllm $(PYTEST_FLAGS)

bench-vllm-gpu: install
	$(RUN) tests.vllm.bench cuda $(CASES)

bench-workers-gpu: install
	$(RUN) tests.vllm.workers cuda $(BENCH_FLAGS)

bench-workers: install
	$(RUN) tests.vllm.workers cpu --no-vllm $(BENCH_FLAGS)

bench-vllm: install .venv-vllm/installed
	$(RUN) tests.vllm.bench cpu

test-install: install
	$(RUN) pytest -m install

proto: install
	$(RUN) grpc_tools.protoc -Idisagg/service/rpc=proto $(foreach kind,python pyi grpc_python,--$(kind)_out=$(PROTO_OUT)) \
		proto/worker.proto

docs: install
	$(RUN) tests.option_tables

bench: install
	$(RUN) disagg bench transfer
