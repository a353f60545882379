PYTHON ?= python3
.PHONY: demo notebook test test-oldest test-gpu lint

# Each environment is made on first use, and again when its requirements change.
.venv-%/ready: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile -r requirements/$*.txt -e .
	touch $@
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	.venv-demo/bin/python notebooks/execute.py notebooks/quickstart.ipynb

notebook: .venv-demo/ready
	.venv-demo/bin/python -m pip install --quiet jupyterlab
	.venv-demo/bin/jupyter lab --ip 127.0.0.1 notebooks/quickstart.ipynb

test: .venv-dev/ready
	.venv-dev/bin/pytest -q -n 2 --dist worksteal

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -q -n 2 --dist worksteal -m core

test-gpu: .venv-dev/ready
	.venv-dev/bin/pytest -q -m gpu tests/test_real_gpu.py
	.venv-dev/bin/python -m benchmarks.gpu

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
