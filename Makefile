# Shorthand for the CMake presets. Everything is built in build/release.
COMMAND := build/release/bin/tallyalloc
TRACES := $(sort $(wildcard bench/traces/*.csv.gz))

.PHONY: build demo test microbench lint clean build-tests

build:
	@scripts/install-deps build
	cmake --preset release
	cmake --build --preset release

demo: build
	@$(COMMAND) replay $(TRACES)
	@echo
	@$(COMMAND) replay bench/traces/multi_stream/fsdp_sharded.csv.gz

build-tests:
	@scripts/install-deps build test
	cmake --preset test
	cmake --build --preset test

test: build-tests
	ctest --preset test --parallel $$(nproc)

microbench: build-tests
	@build/release/bin/tallyalloc_microbench $(TRACES)

lint:
	@scripts/install-deps build test lint
	cmake --preset test
	scripts/lint

clean:
	rm -rf build
