GOLANGCI_LINT := build/tools/golangci-lint
GOLANGCI_LINT_VERSION := 2.12.2
# The linter caches findings by content but with absolute paths, so a shared cache would report another checkout's files.
export GOLANGCI_LINT_CACHE := $(abspath build/lint-cache)
PYTHON ?= python3
# QUICK=1 keeps a run with empty caches within CI's time. See "Tests" in docs/architecture.md.
QUICK ?=
# The recipe runs on this machine, whatever it builds for.
RECIPE := GOOS= GOARCH= PYTHON='$(PYTHON)' go tool recipe $(GOOS:%=-goos=%) $(GOARCH:%=-goarch=%)

# Without cached bytecode, every process that imports torch compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build test test-setup lint lint-go test-go test-all-cuda test-python-cuda clean FORCE

build: bin/replayring

bin/replayring: FORCE
	$(RECIPE) server $@

include $(wildcard mk/*.mk)

# With --jobs these start in order, so the long ones come first and the short ones keep the cores busy to the end.
# Those that compile the same packages stand apart, since Go reuses only what is finished: test-go and test-all-cuda
# share the race detector's, and test-all-cuda and test-python-install the portable ones.
test: test-go test-python-late test-python-early lint-go test-all-cuda test-kafka lint-python test-python-install test-bench lint-bench test-cross

# What most tests start from.
test-setup: bin/replayring .venv/test.stamp $(GOLANGCI_LINT)

lint: lint-go lint-python lint-cuda lint-bench

# Compiling it takes minutes, so conda-forge's build comes first where there is micromamba.
$(GOLANGCI_LINT):
	command -v micromamba >/dev/null && \
		micromamba create --yes --quiet --prefix $(abspath $(@D))/conda --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION) && \
		ln -s conda/bin/golangci-lint $@ || \
		GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

lint-go: $(GOLANGCI_LINT)
	GOGC=400 $(GOLANGCI_LINT) run --allow-serial-runners --build-tags realkafka

# Long tests of buffer, devicetest and store that do one thing at a time, so the race detector would only slow them.
SEQUENTIAL := AgreeWithASlowModel|ALargeBatchGivesWhat|AFarOffsetCosts|NoReplyShowsThatRollouts|FaultyConforms|FailingAnyFileOperation|AFlippedBit|ACrashAtAnyMoment|ARestartAfterAnyStep

# Under the race detector the host leaves out its assembly, the store and the test of waiters most of their cases,
# and allocations cannot be counted, so these also run without it.
test-go:
	go test -race -skip '$(SEQUENTIAL)' ./...
	REPLAYRING_TEST_LARGE=1 go test $(if $(QUICK),-tags quick) ./internal/device/host ./internal/store
	go test ./buffer ./internal/device/devicetest -run '$(SEQUENTIAL)|Allocations|SomeWaiterCanAlwaysGoOn'

# One sub-make for them all: two that ran side by side would each build what they share.
test-all-cuda: $(GOLANGCI_LINT) bin/replayring .venv/test.stamp
	+$(call with_cuda_tools,cuda-lint cuda-tests python-on-cudasim,header nvrtc ptxas zig)

test-python-cuda:
	+$(call with_cuda_tools,python-on-cudasim,header zig)

# Collecting the other files would import every framework for nothing.
DEVICE_TESTS = $(shell grep -l 'mark\.device' python/tests/test_*.py)

.PHONY: python-on-cudasim
# Its wheel reuses the kit's packages, if both are to be built.
python-on-cudasim: bin/replayring $(CUDASIM) .venv/test.stamp | $(if $(filter cuda-tests,$(MAKECMDGOALS)),gpu-kit)
	$(CUDASIM_ENV) REPLAYRING_DEVICE=cuda REPLAYRING_BIN="$(abspath bin/replayring)" .venv/bin/pytest -m device $(DEVICE_TESTS) $(PYTEST_FLAGS)

clean:
	rm -rf bin build dist .venv
