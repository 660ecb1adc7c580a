WHEEL_DIR ?= dist
CROSS_TARGETS := linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64 windows-arm64

.PHONY: wheel cross test-cross

# A wheel is for other machines too. For Linux on x86-64 it has GPU support or fails, unless REPLAYRING_BUILD is cpu.
wheel: | .venv/bin/uv
	REPLAYRING_PORTABLE=1 .venv/bin/python -m pip wheel --quiet --disable-pip-version-check --no-deps . --wheel-dir '$(WHEEL_DIR)'

cross: $(CROSS_TARGETS:%=cross-%)

cross-%: FORCE
	$(RECIPE) -goos=$(word 1,$(subst -, ,$*)) -goarch=$(word 2,$(subst -, ,$*)) -portable server bin/$*/

# Checks types only: `make cross` compiles every dependency again for each target, which takes minutes.
test-cross:
	go run ./internal/testing/crosscheck ./cmd/replayring linux-arm64 darwin-arm64 windows-amd64
