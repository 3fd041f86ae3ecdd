# Every target first sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The tests in a file may share a server, so each file stays on one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve test-fast test test-all lint lock

serve: .venv/.serve
	$(BIN)/lora-serve serve HuggingFaceTB/SmolLM2-135M-Instruct --adapter-dir examples/adapters

test-fast: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test: .venv/.dev
	$(PYTEST) $(ARGS)

test-all: .venv/.dev
	$(PYTEST) --exhaustive $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the image's dependencies. Those in the file stay as they are, unless ARGS=--upgrade.
lock: .venv/.serve
	$(BIN)/pip install uv
	echo "$(TORCH)" | $(BIN)/uv pip compile pyproject.toml --extra s3 --extra gcs --constraint - \
		--python-version 3.11 --python-platform x86_64-manylinux_2_28 --no-header --no-annotate \
		--quiet --output-file k8s/requirements.txt $(ARGS)

.venv/.serve: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e . openai
	touch $@

.venv/.dev: .venv/.serve
	$(BIN)/pip install -e ".[dev]"
# It pins a huggingface-hub that transformers cannot use, and works with the current one.
	$(BIN)/pip install --no-deps lorax-client==0.6.3
	touch $@
