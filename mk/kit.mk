KIT := build/gpu-kit
# A busy machine must not fail a step by being slow.
RUN_KIT := .venv/bin/python $(KIT)/run.py --patience 10 --deadline 1800

# The kit does not use these parts of the package, and has little room.
NOT_IN_KIT := _adapters _aio _kafka _offline _recorder _sb3 _torchrl aio.py grpo.py gym.py hindsight.py kafka.py offline.py sb3.py torchrl.py trl.py

.PHONY: gpu-kit test-gpu-kit

# Portable builds start on a machine older than the one that built them.
gpu-kit: $(CUDA_DIR)/header.stamp $(CUDA_DIR)/zig.stamp
	rm -rf $(KIT)
	$(RECIPE) -portable with go build -ldflags '-s -w' -o $(KIT)/bin/replayring ./cmd/replayring
	$(RECIPE) -portable with go test -c -ldflags '-s -w -funcalign=16' -o $(KIT)/gpu.test ./gpu
	cp -r gpu/kit/. python/replayring LICENSE $(KIT)
	cd $(KIT)/replayring && rm -r $(NOT_IN_KIT)
	find $(KIT) -name __pycache__ -prune -exec rm -r {} +

test-gpu-kit: gpu-kit $(CUDASIM) .venv/test.stamp
	[ $$(du -sb $(KIT) | cut -f1) -lt 40000000 ]
	! objdump -p $(KIT)/bin/replayring $(KIT)/gpu.test | grep -E 'GLIBC_2\.(1[89]|[2-9][0-9])'
	$(CUDASIM_ENV) REPLAYRING_BIN=$(abspath $(KIT))/bin/replayring .venv/bin/pytest -m '' python/tests/test_gpu_kit*.py
	$(if $(QUICK),,$(RUN_KIT) --report $(CUDA_DIR)/rehearsal-report.md --rehearse)
	$(CUDASIM_ENV) $(RUN_KIT) --report $(CUDA_DIR)/simulated-report.md server-starts 'go-*' 'service-*' time-gather time-draw
