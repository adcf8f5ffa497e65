PYTHON ?= python3
BIN := .venv/bin
# For the environment whose stamp is being made. `uv pip` will do too.
PIP ?= $(@D)/bin/python -m pip
ASV := $(BIN)/asv --config asv_benchmarks/asv.conf.json
MACHINE := local
BASELINE := asv_benchmarks/baseline
BASELINE_RUN := $(wildcard $(BASELINE)/*-existing.json)
BASELINE_MACHINE = $(shell $(BIN)/python -c 'import json; print(json.load(open("$(BASELINE)/machine.json"))["machine"])')
CXX_FILES = $(shell find cuda_src tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.hpp' -o -name '*.h')

# The extra for this machine's GPU; `make GPU=cuda12` overrides it. CUDA 13 needs driver 580 and compute capability 7.5.
NVIDIA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12"); exit }')
GPU := $(or $(NVIDIA),$(if $(wildcard /dev/kfd),rocm))
# With no GPU the tests still build every kernel, wherever NVRTC has wheels.
COMPILER := $(or $(GPU),$(if $(filter Linux,$(shell uname -s)),compile))

# Stamps, named after their extras so that a change of GPU installs again.
USER_INSTALL := .venv/installed+$(GPU)
DEV_INSTALL := .venv/installed+dev$(addprefix +,$(COMPILER))
# Each worker has a core, so BLAS threads would only fight over them. One that runs out of tests takes another's.
PARALLEL_PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal
LOWEST := .venv/lowest
comma := ,

.PHONY: demo install lint docs dist quick test test-lowest sanitize bench compare baseline tune

demo: $(USER_INSTALL)
	$(BIN)/ckarray

install: $(DEV_INSTALL)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(ASV) check --python=same

# From a fresh environment, since Sphinx warns only of the pages that it reads again.
docs: install
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs docs/_build

dist: install
	$(BIN)/python -m build --no-isolation

# For use between edits: every layer, and one call of each kernel.
quick: install
	$(PARALLEL_PYTEST) -m quick

test: lint docs
	$(PARALLEL_PYTEST)

# A sample on the lowest versions that pyproject.toml allows: the CPU path, and each kernel built by the oldest NVRTC.
test-lowest: PYTEST = OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/pytest --quiet -p no:cacheprovider
test-lowest: $(LOWEST)/installed
	$(PYTEST) -m "not slow" -k "not (emulator or gpu)" tests/problem tests/epilogue/test_epilogue.py tests/dask/test_dask.py \
		$(patsubst %,tests/front/test_%.py,lists gemm conv signal pool errors) \
		tests/runtime/test_foreign.py tests/project/test_public_api.py
	$(PYTEST) "tests/runtime/test_compile.py::test_every_kernel_builds[sm_90a]" tests/runtime/test_tensor_maps.py \
		"tests/runtime/test_compile.py::test_the_rest_of_the_samples_build_for_hopper[wgmma]"

# Needs a GPU and the CUDA toolkit. API errors are off because cuda-bindings probes for functions that the driver may lack.
sanitize: install
	for tool in memcheck racecheck synccheck; do \
		compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			$(BIN)/pytest tests/plan/test_every_kernel.py tests/front/test_random_calls.py -k gpu || exit; done

# The baseline joins the results, so that the site shows it. In an existing environment asv keeps results only if it is
# told the commit. BENCH takes further options, such as `--bench cpu`.
bench: install
	$(ASV) machine --yes >/dev/null
	$(ASV) machine --yes --machine $(MACHINE) >/dev/null
	$(if $(BASELINE_RUN),mkdir -p .asv/results/$(BASELINE_MACHINE) && cp $(BASELINE)/*.json .asv/results/$(BASELINE_MACHINE))
	OPENBLAS_NUM_THREADS=1 $(ASV) run --python=same --machine $(MACHINE) --set-commit-hash HEAD $(BENCH)
	$(ASV) publish

# On the baseline's card: what has changed since.
compare: MACHINE = $(BASELINE_MACHINE)
compare: bench
	$(ASV) compare --machine $(MACHINE) --split $(BASELINE_RUN:$(BASELINE)/%-existing.json=%) HEAD

# Keeps this commit's run as the baseline, and writes its figures into the pages. MACHINE names the card: h100 or h200.
baseline: RUN = .asv/results/$(MACHINE)/$(shell git rev-parse HEAD | cut -c1-8)-existing.json
baseline: install
	ls $(RUN) .asv/gpu.jsonl
	rm -rf $(BASELINE) && mkdir $(BASELINE)
	cp $(RUN) .asv/results/$(MACHINE)/machine.json .asv/gpu.jsonl $(BASELINE)
	$(BIN)/python asv_benchmarks/page.py

# Times random problems on this machine's card, and fits the cost models' rates to them. SWEEP takes further options.
tune: RATES = $(or $(CKARRAY_RATES),rates.toml)
tune: $(USER_INSTALL)
	mkdir -p .asv
	CKARRAY_RATES= $(BIN)/python asv_benchmarks/sweep.py .asv/sweep.json $(SWEEP)
	$(BIN)/python asv_benchmarks/fit_rates.py .asv/sweep.json "$(RATES)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(USER_INSTALL) $(DEV_INSTALL): pyproject.toml | $(BIN)/pip
	VIRTUAL_ENV=$(@D) $(PIP) install --disable-pip-version-check --editable ".$(EXTRAS:%=[%])"
	touch $@

$(LOWEST)/installed: pyproject.toml tests/support/requirements.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/support/requirements.py >$(LOWEST)/requirements.txt
	VIRTUAL_ENV=$(@D) $(PIP) install --quiet --disable-pip-version-check -r $(LOWEST)/requirements.txt \
		filelock hypothesis pytest
	touch $@

$(USER_INSTALL): EXTRAS = $(GPU)
$(DEV_INSTALL): EXTRAS = dev$(addprefix $(comma),$(COMPILER))
