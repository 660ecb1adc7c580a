.PHONY: soak

# Takes DURATION (20m), RATE (5000 rows a second), SEED and SERVER. On the simulated driver:
#   make cudasim && LD_LIBRARY_PATH=$PWD/build/cudasim REPLAYRING_DEVICE=cuda make soak DURATION=5m
soak: $(filter bin/%,$(SERVER))
	go run ./internal/testing/soak -server '$(SERVER)' -seed '$(SEED)' $(DURATION:%=-duration %) $(RATE:%=-rate %)
