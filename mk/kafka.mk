# They share one cluster. Go's come last, since some of them kill its brokers.
KAFKA_TESTS := .venv/bin/pytest -m realkafka python/tests/test_real_kafka.py; \
	go test -tags realkafka -count=1 -parallel 8 -v -run ^TestRealKafka ./ingest

.PHONY: test-kafka

# scripts/kafka exits with 77 where Java or Maven is missing.
test-kafka: bin/replayring .venv/test.stamp
	@scripts/kafka fetch; status=$$?; \
	if [ $$status = 77 ] && [ "$$CI" != true ]; then echo "SKIPPED: the tests against Apache Kafka"; exit 0; fi; \
	[ $$status = 0 ] && REPLAYRING=$(abspath bin/replayring) scripts/kafka run --brokers 2 -- sh -ec '$(KAFKA_TESTS)'
