GOLANGCI_LINT := build/tools/golangci-lint
GOLANGCI_LINT_VERSION := 2.12.2
PYTHON ?= python3
# The recipe runs on this machine, whatever it builds for.
RECIPE := GOOS= GOARCH= PYTHON='$(PYTHON)' go tool recipe $(GOOS:%=-goos=%) $(GOARCH:%=-goarch=%)

# Without cached bytecode, every process that imports torch compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build test lint lint-go test-go test-all-cuda test-python-cuda clean FORCE

build: bin/replayring

bin/replayring: FORCE
	$(RECIPE) server $@

include $(wildcard mk/*.mk)

test: lint-python lint-go lint-bench test-go test-python test-kafka test-all-cuda test-bench test-cross

lint: lint-go lint-python lint-cuda lint-bench

# Compiling it takes minutes, so conda-forge's build comes first where there is micromamba.
$(GOLANGCI_LINT):
	command -v micromamba >/dev/null && \
		micromamba create --yes --quiet --prefix $(abspath $(@D))/conda --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION) && \
		ln -s conda/bin/golangci-lint $@ || \
		GOBIN=$(abspath $(@D)) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

lint-go: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run --allow-serial-runners --build-tags realkafka

# Under the race detector the host leaves out its assembly, the store and the property test most of their cases,
# and allocations cannot be counted, so these also run without it.
test-go:
	go test -race ./...
	REPLAYRING_TEST_LARGE=1 go test ./internal/device/host ./internal/store
	go test ./buffer -run 'Allocations|TablesAgreeWithASlowModel'

# One sub-make for them all: two that ran side by side would each build what they share.
test-all-cuda: $(GOLANGCI_LINT) bin/replayring .venv/test.stamp
	+$(call with_cuda_tools,cuda-lint cuda-tests python-on-cudasim,header nvrtc ptxas zig)

test-python-cuda:
	+$(call with_cuda_tools,python-on-cudasim,header zig)

.PHONY: python-on-cudasim
python-on-cudasim: bin/replayring $(CUDASIM) .venv/test.stamp
	$(CUDASIM_ENV) REPLAYRING_DEVICE=cuda REPLAYRING_BIN="$(abspath bin/replayring)" .venv/bin/pytest -m device $(PYTEST_FLAGS)

clean:
	rm -rf bin build dist .venv
