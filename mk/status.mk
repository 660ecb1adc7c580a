.PHONY: status-screenshot

status-screenshot: .venv/test.stamp bin/replayring
	REPLAYRING_BIN=$(abspath bin/replayring) PYTHONPATH=. OMP_NUM_THREADS=1 \
		.venv/bin/python python/tests/status_screenshot.py docs/operate/status.png
