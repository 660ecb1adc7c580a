.PHONY: fuzz

FUZZTIME ?= 10m
FUZZ ?= Fuzz
FUZZ_PACKAGES ?= tensor graph ingest ingest/internal/broker internal/session internal/store

# Runs each target whose name matches FUZZ for FUZZTIME. A finding is saved under its package's testdata/fuzz, where
# go test replays it. `go test -fuzz` works too, but it also instruments every library, which slows each input down.
fuzz:
	@set -e; for package in $(FUZZ_PACKAGES); do \
		binary=$(abspath build/fuzz)/$$(basename $$package).test; \
		go test -c -gcflags="$$(go list -m)/...=-d=libfuzzer" -o $$binary ./$$package; \
		for target in $$(cd $$package && $$binary -test.list '$(FUZZ)' | grep '^Fuzz'); do \
			echo "$$package $$target"; \
			(cd $$package && $$binary -test.run '^$$' -test.fuzz "^$$target\$$" -test.fuzztime $(FUZZTIME) \
				-test.fuzzminimizetime 20x -test.fuzzcachedir $(abspath build/fuzz/corpus) $(FUZZ_FLAGS)); \
		done; \
	done
