# Every target sets up what it needs in .venv. Add extras like this: make run EXTRAS=cuda,torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,

.PHONY: run test lint fuzz bench

run: install-run
	$(BIN)/primkey run $(ARGS)

test: install-test
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

lint: install-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p primkey.serial -p primkey.primitives -p primkey.fuzz

fuzz: install-fuzz
	PRIMKEY_FUZZ_SCALE=20 $(BIN)/pytest -q fuzz
	$(BIN)/python -m primkey.fuzz.guided

# Times DEVICE, and rewrites its figures in the docs. A run of norms.py resumes from its log.
DEVICE ?= cpu
RESULTS ?= build/bench/$(shell git describe --always --dirty 2>/dev/null)-$(DEVICE)
GPU_PEERS := cupy-cuda13x liger-kernel quack-kernels flashinfer-python fla-core nvidia-cudnn-frontend
BENCH := $(BIN)/python tests/benchmarks
NORMS := $(BENCH)/norms.py --device $(DEVICE) --seed 1 $(ARGS)

bench: install-bench
	$(BIN)/pip install -q diffusers timm transformers $(if $(filter cuda,$(DEVICE)),$(GPU_PEERS))
	mkdir -p $(RESULTS)
	for script in $(if $(filter cpu,$(DEVICE)),startup user_kernels keys cache); do \
		$(BENCH)/$$script.py --json $(RESULTS)/$$script.json || exit; \
	done
	for script in overhead fusions models; do \
		$(BENCH)/$$script.py --device $(DEVICE) --json $(RESULTS)/$$script.json || exit; \
	done
	$(NORMS) --json $(RESULTS)/norms-random.jsonl --suite random --threads 1
	$(NORMS) --json $(RESULTS)/norms.jsonl --suite group,batch,rows,awkward
	$(BENCH)/publish.py --store $(DEVICE) $(RESULTS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

extras-test := test
extras-lint := lint,fuzz,torch
extras-fuzz := test,fuzz
extras-bench := bench $(filter cuda,$(DEVICE))
extras = $(subst $() ,$(comma),$(strip $(extras-$*) $(EXTRAS)))

# The strict editable install is a tree of links, which mypy and import-linter can follow. It is
# repeated when the list of source files, pyproject.toml or the extras change.
install-%: $(BIN)/python
	@checksum="$$(find serial primitives fuzz -name '*.py' | sort | cat - pyproject.toml | cksum) $(extras)"; \
	if [ ! -d build ] || [ "$$checksum" != "$$(cat $(VENV)/$@ 2>/dev/null)" ]; then \
		echo "installing into $(VENV)"; \
		$(BIN)/pip install -q -e '.$(if $(extras),[$(extras)])' --config-settings editable_mode=strict \
			&& echo "$$checksum" > $(VENV)/$@; \
	fi
