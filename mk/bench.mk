BENCH := build/bench
BENCH_INSTALL := .venv/bin/uv pip install --quiet --python
ROWS ?=
SIZE ?= full

.PHONY: bench bench-sb3 test-bench lint-bench

bench: bin/replayring $(BENCH)/floor $(BENCH)/link $(BENCH)/ingest.test $(BENCH)/peers.stamp $(BENCH)/reverb.stamp
	set -f; $(BENCH)/peers/bin/python -m bench --size $(SIZE) $(ROWS); status=$$?; \
	[ $$status -gt 1 ] || $(BENCH)/peers/bin/python -m bench.chart $(BENCH)/results.json && exit $$status

bench-sb3: .venv/test.stamp bin/replayring
	.venv/bin/python -m bench.sb3_training

test-bench: .venv/test.stamp bin/replayring $(BENCH)/floor
	.venv/bin/pytest bench/tests

lint-bench: .venv/test.stamp
	.venv/bin/mypy --config-file bench/mypy.ini

$(BENCH)/floor $(BENCH)/link: FORCE
	go build -o $@ ./bench/$(@F)

$(BENCH)/ingest.test: FORCE
	go test -c -o $@ ./ingest

# $(call attempt,SIDE,COMMAND) keeps a failed install's output in SIDE.failed, for the report to quote.
attempt = if { $(2); } >$(BENCH)/$(1).failed 2>&1; then rm $(BENCH)/$(1).failed; else cat $(BENCH)/$(1).failed; fi
peer = $(call attempt,$(1),$(BENCH_INSTALL) $(BENCH)/peers $(2))

$(BENCH)/peers.stamp: mk/bench.mk | .venv/bin/uv
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python $(BENCH)/peers
	$(BENCH_INSTALL) $(BENCH)/peers --editable . matplotlib
	$(call peer,cpprb,'cpprb~=11.0')
	$(call peer,sb3,'stable-baselines3~=2.9')
	$(call peer,torchrl,'torchrl~=0.15.0')
	$(call peer,tianshou,'tianshou~=2.1')
	$(call peer,flashbax,'flashbax~=0.1.3')
	touch $@

# Reverb's newest release needs an older TensorFlow, NumPy and Python than the other peers.
$(BENCH)/reverb.stamp: mk/bench.mk | .venv/bin/uv
	mkdir -p $(BENCH)
	$(call attempt,reverb,.venv/bin/uv venv --quiet --allow-existing --python 3.11 $(BENCH)/reverb && \
		$(BENCH_INSTALL) $(BENCH)/reverb 'dm-reverb[tensorflow]==0.14.0' 'numpy<2')
	touch $@
