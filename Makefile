PYTHON ?= python3
GPU_PYTHON ?= 3.12
PYTEST = pytest -q --tb=short -n 2 --dist worksteal
# Packages are installed uncompiled, so that only the modules in use are compiled, once.
unexport PYTHONDONTWRITEBYTECODE
.PHONY: system minio demo notebook test test-others test-light test-ml test-browser test-ray test-bucket test-oldest test-newest test-colab test-transformers4 test-gpu gpu-wheels test-gpu-on-cpu bench lint

# Each environment is made on first use, and again when its requirements change.
.venv-%/ready: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile -r requirements/$*.txt -e .
	touch $@
.PRECIOUS: .venv-%/ready
.venv-oldest/ready: PYTHON = $$(.ci/python 3.10)
.venv-newest/ready: PYTHON = $$(.ci/python 3.14)

# Colab's packages first. Installing memguard must then leave every one of them as it is.
.venv-colab/ready: pyproject.toml requirements/colab.txt
	$$(.ci/python 3.13) -m venv --clear .venv-colab
	.venv-colab/bin/python -m pip install --quiet --no-compile -r requirements/colab.txt
	.venv-colab/bin/python -m pip freeze > .venv-colab/before.txt
	.venv-colab/bin/python -m pip install --quiet --no-compile -e .
	.venv-colab/bin/python -m pip freeze > .venv-colab/after.txt
	! grep -vxFf .venv-colab/after.txt .venv-colab/before.txt
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python notebooks/execute.py notebooks/quickstart.ipynb

notebook: .venv-demo/ready
	.venv-demo/bin/python -m pip install --quiet jupyterlab
	.venv-demo/bin/jupyter lab --ip 127.0.0.1 --allow-root notebooks/quickstart.ipynb

system:
	.ci/system

# Apart, since every fork is slower in a process that has imported torch.
test: system minio test-light test-ml test-others

test-others: system minio
	$(MAKE) -j2 -o minio test-ray test-bucket test-browser test-gpu-on-cpu

test-light: .venv-dev/ready
	.venv-dev/bin/$(PYTEST) tests --ignore-glob='*/ml' $(addprefix --ignore=tests/,browser bucket ray)

# The longest tests come first, so that both processes end together.
test-ml: .venv-dev/ready
	.venv-dev/bin/$(PYTEST) tests/notebook/ml $(filter-out tests/notebook/ml,$(wildcard tests/*/ml))

test-browser: .venv-dev/ready
	.venv-dev/bin/pytest -q -rs tests/browser

test-ray: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.cluster -m pytest -q -rs tests/ray

# MinIO stands for S3. Without it, these tests are skipped.
minio:
	command -v minio >/dev/null || test -x .venv-minio/bin/minio || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p $(CURDIR)/.venv-minio -c conda-forge minio-server

test-bucket: .venv-dev/ready minio
	.venv-dev/bin/pytest -q -rs tests/bucket

test-colab: .venv-colab/ready
	.venv-colab/bin/$(PYTEST) tests/notebook tests/cells tests/loading --ignore-glob='*/ml'

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/$(PYTEST) $(addprefix tests/test_,api.py public_surface.py released_formats.py) \
		$(addprefix tests/mapping/test_,differential.py effects.py resume.py same_answer.py)

# The tests that lean on bytecode and on Python's own objects. NEWEST names others.
NEWEST = tests/test_api.py $(addprefix tests/mapping/test_,hidden_state.py staleness.py)
test-newest: .venv-newest/ready
	.venv-newest/bin/$(PYTEST) $(NEWEST)

# Only the older packages, which go in front of the usual environment.
.venv-transformers4/ready: requirements/transformers4.txt .venv-dev/ready
	.venv-dev/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv-transformers4 -r $<
	touch $@

test-transformers4: .venv-transformers4/ready
	PYTHONPATH=$(CURDIR)/.venv-transformers4 .venv-dev/bin/$(PYTEST) -p no:huggingface_hub \
		tests/cells/ml/test_large_calls.py tests/mapping/ml/test_rules.py \
		-k "large_calls or mask or shape or channels or audio or removed or unbounded"

# For a GPU machine with no network: it uses the installed Python, torch and transformers, and any wheels that
# `make gpu-wheels` has fetched elsewhere. The figures go to gpu.json.
test-gpu:
	$(if $(wildcard .gpu-wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
		--upgrade --target .gpu-site .gpu-wheels/*.whl)
	PYTHONPATH=$(CURDIR):$(CURDIR)/.gpu-site $(PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		--dest .gpu-wheels -r requirements/gpu-wheels.txt

test-gpu-on-cpu: .venv-dev/ready
	$(MAKE) test-gpu PYTHON=.venv-dev/bin/python GPU_OPTIONS=--cpu

# A missed target fails the whole, but does not stop the rest.
bench: .venv-dev/ready minio
	status=0; for arguments in speed costs streams preflight preflight_records "speed --tenfold" "cluster -m benchmarks.ray_speed"; do \
		.venv-dev/bin/python -m benchmarks.$$arguments || status=1; \
	done; exit $$status

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports --no-cache
