PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
export CHROMIUM ?= chromium

.PHONY: browser demo docs gpu lint pytest s3 test

demo: $(VENV)/installed
	$(BIN)/stepstore demo

docs: $(VENV)/installed
	$(BIN)/mkdocs build
	@echo "To read and search the site, run: $(BIN)/mkdocs serve"

# With --jobs 2, the checks of the source run beside the tests.
test: lint pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests start Python anew, which takes three times as long if it may not keep its bytecode.
pytest: export PYTHONDONTWRITEBYTECODE =
# Idle BLAS threads would spin on the other worker's core, and glibc would give back memory that the next test needs.
pytest: export OPENBLAS_THREAD_TIMEOUT = 4
pytest: export GLIBC_TUNABLES = glibc.malloc.top_pad=67108864:glibc.malloc.mmap_threshold=33554432
pytest: $(VENV)/installed browser
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# This installs nothing, since a cluster's nodes are often offline. It uses the venv if there is one, and else PYTHON.
# All of it ends within 8 minutes. The benchmark runs even after a failed test, as GPU time is scarce.
gpu: GPU_PYTHON = $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON))
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: export HF_HUB_OFFLINE = 1
gpu:
	@test -d stepstore.egg-info || $(GPU_PYTHON) -c 'import setuptools; setuptools.setup()' --quiet egg_info
	end=$$(($$(date +%s) + 470)); \
	timeout --foreground -s INT 170 $(GPU_PYTHON) -um pytest -v --tb=short -m gpu tests/test_gpu.py; tests=$$?; \
	timeout --foreground -s INT $$((end - $$(date +%s))) $(GPU_PYTHON) -u benchmarks/gpu.py $(GPU_OPTIONS) && exit $$tests

# This runs the S3 tests against SeaweedFS in place of the mock. conda-forge has it, as `seaweedfs`.
WEED ?= weed
s3: $(VENV)/installed
	STEPSTORE_TEST_WEED=$(WEED) $(BIN)/pytest tests/test_s3.py

# The report's tests drive Chromium. Off Debian, install it yourself, or name another in CHROMIUM.
browser:
	command -v $(CHROMIUM) || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends chromium; }

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[model,dev]'
	touch $@
