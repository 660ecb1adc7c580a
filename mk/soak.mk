.PHONY: soak soak-server soak-python

soak: soak-server soak-python

# Takes DURATION (20m), RATE (5000 rows a second), SESSIONS (0), SEED and SERVER. On the simulated driver:
#   make cudasim && LD_LIBRARY_PATH=$PWD/build/cudasim REPLAYRING_DEVICE=cuda make soak-server DURATION=5m
soak-server: $(filter bin/%,$(SERVER))
	go run ./internal/testing/soak -server '$(SERVER)' -seed '$(SEED)' $(DURATION:%=-duration %) $(RATE:%=-rate %) $(SESSIONS:%=-sessions=%)

# Takes KILLS (1000), SEED and SERVER.
soak-python: .venv/test.stamp $(filter bin/%,$(SERVER))
	REPLAYRING_BIN='$(abspath $(SERVER))' PYTHONPATH=python/tests:. .venv/bin/python -m soak $(SEED:%=--seed %) $(KILLS:%=--kills %)
