PYTEST_FLAGS ?=
VENV_INSTALL := .venv/bin/uv pip install --quiet --python .venv/bin/python --editable

.PHONY: lint-python test-python

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/demo.stamp: pyproject.toml | .venv/bin/uv
	$(VENV_INSTALL) '.[demo]'
	touch $@

.venv/test.stamp: pyproject.toml | .venv/demo.stamp
	$(VENV_INSTALL) '.[demo,test]'
	touch $@

lint-python: .venv/test.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy python/replayring examples

test-python: .venv/test.stamp bin/replayring
	.venv/bin/pytest $(PYTEST_FLAGS)
