.PHONY: test
test:
	python3 -m venv .venv
	.venv/bin/pip install -q -U pip
	.venv/bin/pip install -q --group test .
	.venv/bin/pytest
