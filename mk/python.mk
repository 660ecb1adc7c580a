PYTEST_FLAGS ?=
VENV_INSTALL := .venv/bin/uv pip install --quiet --python .venv/bin/python --editable
PYTHON_PARTS := test-python-early test-python-late test-python-install

.PHONY: lint-python test-python $(PYTHON_PARTS)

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

test-python $(PYTHON_PARTS): .venv/test.stamp bin/replayring
	.venv/bin/pytest $(PYTEST_PART) $(PYTEST_FLAGS)

# pytest uses one core, so `make test` runs it in parts, by the files' names. Each file is in exactly one.
test-python-early: PYTEST_PART = --ignore-glob='*/test_[j-z]*.py' --ignore=python/tests/test_install.py
test-python-late: PYTEST_PART = --ignore-glob='*/test_[!j-z]*.py'
test-python-install: PYTEST_PART = python/tests/test_install.py
