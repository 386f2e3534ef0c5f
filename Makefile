PYTHON ?= python$(shell cat .python-version)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable
# uv compiles no bytecode, so Python must cache it, or every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test browser lint mypy-cache docs notebook benchmark-tools compatibility gpu

demo: $(INSTALLED)
	@$(BIN)/topicvae demo

test: $(INSTALLED) browser
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The report's tests need Chromium on the PATH.
browser:
	command -v chromium || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends chromium; }

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache

# CI fills the cache while the tests run. `lint` reports the errors.
mypy-cache: $(INSTALLED)
	-$(BIN)/mypy --num-workers 0 src > /dev/null

docs: $(INSTALLED)
	$(BIN)/python docs/generate_references.py

notebook: $(INSTALLED)
	$(INSTALL) '.[notebook]'
	$(BIN)/jupyter execute --inplace docs/tutorial.ipynb

benchmark-tools: $(INSTALLED)
	$(INSTALL) '.[benchmarks]'

# The oldest supported transformers goes into a temporary directory, because .venv keeps the latest.
compatibility: $(INSTALLED)
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	$(BIN)/uv pip install --python $(BIN)/python --target "$$directory" transformers~=5.17.0 huggingface-hub~=1.33.0 && \
	$(BIN)/python tests/checkpoint_compatibility.py "$$directory"

# Installs nothing, so that GPU_PYTHON can be the host's Python with its CUDA build of torch.
GPU_PYTHON ?= $(BIN)/python
gpu: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu:
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()"
	$(GPU_PYTHON) -m pytest -q -m gpu $$(grep -rl --include='*.py' mark.gpu tests)
	$(GPU_PYTHON) -m benchmarks.speed --sections hot-paths generation --synthetic

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt uv
	$(INSTALL) '.[dev]'
	touch $@
