# Shorthand for the CMake presets. All but `make check` build in build/release.
COMMAND := build/release/bin/tallyalloc
TRACES := $(sort $(wildcard bench/traces/*.csv.gz))
# The test environment's, once configure-tests has made it.
PYTHON = "$$(scripts/python-env)/bin/python"

.PHONY: build demo check test real-jobs sharing test-versions release-check bench shapes sensitivity soak gpu-bundle wheel lint clean configure-tests build-tests

build:
	@scripts/install-deps build
	cmake --preset release
	cmake --build --preset release

demo: build
	@$(COMMAND) replay $(TRACES)
	@echo
	@$(COMMAND) replay bench/traces/multi_stream/fsdp_sharded.csv.gz
	@echo
	@$(COMMAND) compare $(TRACES) --backend sim --least-cap --html build/report.html
	@echo "The report is in build/report.html"

check:
	@scripts/install-deps build check
	cmake --preset check --log-level=WARNING
	cmake --build --preset check
	ctest --preset check --parallel $$(nproc) --progress

configure-tests:
	@scripts/install-deps build test
	@scripts/python-env >/dev/null
	@scripts/onnxruntime-env
	cmake --preset test -DTALLY_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON) $(CMAKE_FLAGS) \
	  -DTALLY_CUDA_INCLUDE="$$(echo "$$(scripts/python-env)"/lib/python3*/site-packages/nvidia/cu13/include)"

build-tests: configure-tests
	cmake --build --preset test

test: build-tests
	ctest --preset test --parallel $$(nproc)

real-jobs: build-tests
	@$(PYTHON) tests/python/real_jobs/run.py

sharing: build-tests
	@$(PYTHON) tests/python/real_jobs/sharing.py

test-versions: build-tests
	PYTHONPATH=build/release/package $(PYTHON) tests/python/check_versions.py

# What is too slow for CI, and rarely finds anything: path-sensitive analysis, and building the packages.
release-check: build-tests
	@scripts/install-deps lint
	scripts/lint --analyzer
	TALLY_BUILD=$(CURDIR)/build/release $(PYTHON) -m pytest -q -m builds_a_package tests/python/package tests/python/cmake

bench: build-tests
	@$(PYTHON) bench/micro/run.py $(TRACES)

shapes: build
	@python3 bench/shapes/judge.py

sensitivity: configure-tests
	cmake --build build/release --target tallyalloc_sensitivity
	@build/release/bin/tallyalloc_sensitivity $(TRACES)

soak: build-tests
	@scripts/soak
	@$(PYTHON) tests/python/differential/run.py --programs 2000

gpu-bundle: build-tests
	@PYTHON=$(PYTHON) scripts/make-gpu-bundle build/release build/gpu-bundle

# ALL_TORCH=1 builds the adapter for every supported release of torch, and not only for the tests' one.
wheel:
	@scripts/install-deps build test
	$(PYTHON) scripts/make_wheel.py . build/dist $(if $(ALL_TORCH),--all-torch)

lint: configure-tests
	@scripts/install-deps lint
	scripts/lint

clean:
	rm -rf build
