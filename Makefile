PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
export CHROMIUM ?= chromium
export FIREFOX ?= firefox-esr

.PHONY: browser browsers demo docs gpu gpu-benchmark gpu-test lint node-packages pytest s3 test test-all test-slow wheels

demo: $(VENV)/installed
	$(BIN)/stepstore demo

docs: $(VENV)/installed
	$(BIN)/mkdocs build
	@echo "To read and search the site, run: $(BIN)/mkdocs serve"

# With --jobs 2, the checks of the source run beside the tests.
test: lint pytest

test-all: test
	$(MAKE) test-slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests start Python anew, which takes three times as long if it may not keep its bytecode.
pytest test-slow: export PYTHONDONTWRITEBYTECODE =
# Idle BLAS threads would spin on the other worker's core, and glibc would give back memory that the next test needs.
pytest test-slow: export OPENBLAS_THREAD_TIMEOUT = 4
pytest test-slow: export GLIBC_TUNABLES = glibc.malloc.top_pad=67108864:glibc.malloc.mmap_threshold=33554432
PYTEST = $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(TEST_OPTIONS)

pytest: $(VENV)/installed browser
	$(PYTEST) -m 'not slow'

# These are the whole studies, packaging, the compiler, most families of models and the longest other tests.
test-slow: $(VENV)/installed browsers
	$(PYTEST) -m slow

# Run this where there is a network, and copy the checkout with its folder `wheels` to a node that has none.
NODE_PYTHON ?= 3.12
NODE_MACHINE ?= x86_64
wheels:
	$(PYTHON) scripts/wheels.py gather wheels --python $(NODE_PYTHON) --machine $(NODE_MACHINE) --only $(ONLY)

# The GPU targets need no network. They use the venv if there is one, and else PYTHON with what it lacks from `wheels`.
GPU_PYTHON = $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON))
NODE_PACKAGES = $(CURDIR)/build/node-packages
ON_NODE = HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH=$(CURDIR):$(NODE_PACKAGES)$(if $(PYTHONPATH),:$(PYTHONPATH))
GPU_TESTS = tests/extraction/test_kernels.py tests/extraction/test_gpu.py
WITHIN_5_MINUTES = timeout --foreground -s INT -k 10 270

# The benchmark runs even after a failed test, as GPU time is scarce.
gpu:
	$(MAKE) --keep-going --jobs 1 gpu-test gpu-benchmark

gpu-test: node-packages
	$(ON_NODE) $(WITHIN_5_MINUTES) $(GPU_PYTHON) -m pytest -v --tb=short --one-gpu-kind $(GPU_TESTS) $(TEST_OPTIONS)

gpu-benchmark: node-packages
	$(ON_NODE) $(WITHIN_5_MINUTES) $(GPU_PYTHON) benchmarks/gpu.py $(GPU_OPTIONS)

# Only a machine without a GPU may rehearse on its CPU. CUDA_VISIBLE_DEVICES= asks for that on any machine.
node-packages:
	@! nvidia-smi -L >/dev/null 2>&1 || test -z "$${CUDA_VISIBLE_DEVICES-all}" || \
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
	{ echo "The torch of $(GPU_PYTHON) finds no GPU; name another Python in GPU_PYTHON."; exit 1; }
	$(GPU_PYTHON) scripts/wheels.py unpack wheels $(NODE_PACKAGES)
	test -d stepstore.egg-info || $(ON_NODE) $(GPU_PYTHON) -c 'import setuptools; setuptools.setup()' --quiet egg_info

# This runs the S3 tests against SeaweedFS in place of the mock. conda-forge has it, as `seaweedfs`.
WEED ?= weed
s3: $(VENV)/installed
	STEPSTORE_TEST_WEED=$(WEED) $(BIN)/pytest tests/store/test_s3.py

# The page's tests drive Chromium, and the slow ones Firefox too. Off Debian, install them yourself, or name others.
APT_INSTALL = $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends
browser:
	command -v $(CHROMIUM) || { $(APT_INSTALL) chromium; }

browsers: browser
	command -v $(FIREFOX) || { $(APT_INSTALL) firefox-esr; }

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[model,dev]'
	touch $@
