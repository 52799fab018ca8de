# Each target that needs packages sets up .venv first. PYTHON is the interpreter that .venv is made from.
PYTHON ?= python3
BIN := .venv/bin
CPP_TESTS := tests/kernels tests/amp/test_multi_tensor.py tests/compiler/skipping/test_*_kernels.py tests/compiler/fusion/test_layers.py tests/compiler/fusion/test_edges.py \
	-k "not triton and not flash"

.PHONY: model-table docs demo test test-cpus lint sweep sanitize operators benchmark gpu-rehearsal gpu-check test-oldest test-newest test-deepspeed

demo: .venv/demo.done
	$(BIN)/python examples/demo.py $(if $(TEXT),--text "$(TEXT)") $(ARGS)

test: .venv/dev.done
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Strict: a link to a missing page or heading fails the build.
docs: .venv/dev.done
	$(BIN)/mkdocs build $(ARGS)

test-cpus: .venv/dev.done
	OMP_WAIT_POLICY=passive $(BIN)/python scripts/each_instruction_set.py -n 2 $(ARGS)

sweep: .venv/dev.done
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal -m sweep $(ARGS)

# Python is not built with the sanitizer, so its library is preloaded, and libstdc++ for it to find the `throw` in.
# A report ends the process, and would be lost if pytest captured the file descriptors.
sanitize: .venv/dev.done
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	CXX="env -u LD_PRELOAD g++ -fsanitize=address -g1" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	PYTHONMALLOC=malloc OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --capture=sys $(or $(ARGS),$(CPP_TESTS))

operators: .venv/dev.done
	$(BIN)/python scripts/conformance.py --table docs/reference/operators.md $(ARGS)

benchmark: .venv/dev.done
	$(BIN)/python benchmarks/compare.py $(ARGS)

model-table: .venv/dev.done
	$(BIN)/python tests/architectures.py

gpu-rehearsal: .venv/dev.done
	$(BIN)/python -m scripts.gpu_rehearsal $(ARGS)

# Installs nothing, since a GPU machine may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py $(ARGS)

# Upgrades on each run, to what `pip install` gives users today.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade -e ".[dev]" torch torchvision
	OMP_WAIT_POLICY=passive .venv-newest/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e ".[dev]" "torch==2.11.*"
	OMP_WAIT_POLICY=passive .venv-oldest/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# Apart, since accelerate imports DeepSpeed wherever it is installed, which would slow and change the other tests.
test-deepspeed:
	$(PYTHON) -m venv .venv-deepspeed
	.venv-deepspeed/bin/pip install -q -e ".[dev]" deepspeed
	OMP_WAIT_POLICY=passive .venv-deepspeed/bin/python -m pytest -q -m sweep tests/sharding -k "deepspeed or zero" $(ARGS)

.venv/%.done: pyproject.toml
	@echo "Installing ortmodule[$*] into .venv; the first time, this takes a few minutes"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
