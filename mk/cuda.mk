CUDA_DIR := build/cuda
CUDA_INCLUDE := $(CUDA_DIR)/header/nvidia/cuda_runtime/include
CUDA_KERNELS := $(wildcard gpu/kernels/*.cu gpu/kernels/*.cuh)
CUDASIM := build/cudasim/libcuda.so.1
CUDASIM_OBJECTS := $(patsubst gpu/%.cc,build/%.o,$(wildcard gpu/cudasim/*.cc))
CUDA_TESTED := ./buffer/... ./graph/... ./api/... ./cmd/... $(if $(QUICK),,./internal/store/...)

# Runs a command whose Go builds have GPU support.
WITH_GPU := $(RECIPE) with
# The environment in which such a build finds the simulated driver.
CUDASIM_ENV := LD_LIBRARY_PATH="$(abspath $(dir $(CUDASIM)))$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"

.PHONY: cudasim ptx lint-cuda test-cuda cuda-lint cuda-tests test-ptx test-gpu test-cuda-service

.PRECIOUS: $(CUDA_DIR)/%.stamp
$(CUDA_DIR)/%.stamp:
	$(RECIPE) fetch $*
	touch $@

$(CUDA_DIR)/kernels.ptx: $(CUDA_KERNELS) gpu/kernels/compile.py $(CUDA_DIR)/nvrtc.stamp
	$(PYTHON) gpu/kernels/compile.py $(CUDA_DIR)/nvrtc/nvidia/cuda_nvrtc/lib > $@.new
	mv $@.new $@

ptx: $(CUDA_DIR)/kernels.ptx
	cp $< gpu/kernels/kernels.ptx

cudasim: $(CUDASIM)

# The sanitizer stops at arithmetic that C++ leaves undefined, where a CPU and a GPU would differ.
build/cudasim/%.o: gpu/cudasim/%.cc $(wildcard gpu/cudasim/*.h) $(CUDA_KERNELS) $(CUDA_DIR)/header.stamp
	mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 -Wall -Wextra -Wno-unknown-pragmas -fPIC -fvisibility=hidden -ftls-model=initial-exec \
		-ffp-contract=off -fsanitize=shift,float-cast-overflow,integer-divide-by-zero -fsanitize-undefined-trap-on-error \
		-isystem $(CUDA_INCLUDE) -c -o $@ $<

$(CUDASIM): $(CUDASIM_OBJECTS)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o $@ $^

# Runs target $(1) if the wheels $(2) can be had.
define with_cuda_tools
	@if $(MAKE) --no-print-directory -s $(2:%=$(CUDA_DIR)/%.stamp); then $(MAKE) --no-print-directory $(1); \
	else echo "SKIPPED: $@, because pip could not get the CUDA tools"; [ "$$CI" != true ]; fi
endef

lint-cuda: $(GOLANGCI_LINT)
	+$(call with_cuda_tools,cuda-lint,header)

test-cuda:
	+$(call with_cuda_tools,cuda-tests,header nvrtc ptxas zig)

cuda-lint: $(GOLANGCI_LINT)
	$(WITH_GPU) $(GOLANGCI_LINT) run --allow-serial-runners --build-tags cuda ./gpu/... ./cmd/... ./internal/device/devicetest/...

cuda-tests: test-ptx test-gpu test-cuda-service test-gpu-kit

test-ptx: $(CUDA_DIR)/kernels.ptx $(CUDA_DIR)/ptxas.stamp
	@cmp $< gpu/kernels/kernels.ptx || { echo "gpu/kernels/kernels.ptx is out of date: run make ptx"; exit 1; }
	for arch in sm_80 sm_90; do \
		$(CUDA_DIR)/ptxas/nvidia/cuda_nvcc/bin/ptxas --warning-as-error --warn-on-spills -arch $$arch -o $(CUDA_DIR)/$$arch.cubin $< || exit; \
	done

# Go's test cache cannot see the simulated driver change, hence -count=1.
test-gpu: $(CUDASIM)
	$(CUDASIM_ENV) REPLAYRING_TEST_LARGE=1 $(WITH_GPU) go test -race -count=1 ./gpu/...

# The test of waiters uses only the host.
test-cuda-service: $(CUDASIM)
	$(CUDASIM_ENV) $(WITH_GPU) go test -count=1 -skip SomeWaiterCanAlwaysGoOn $(CUDA_TESTED)
