# Needs Python 3.15 and Java 17 or newer. Everything else is installed into this directory.
PYTHON ?= python3
UV := .tools/bin/uv
READY := .venv/.ready
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
BENCHMARKS ?= memory_pass float32_input spark_pass scaling start_up default_fit real_optima selection spark_fit interfaces keys cost_model long_runs long_sequences mixed_models multimodal_models tomography low_rank many_components limits algorithms

.PHONY: setup demo test test-spark test-connect test-cluster lint lint-docker format reference bench bench-models bench-interfaces dist cluster

setup: $(READY)

demo: | $(UV)
	$(UV) sync --quiet --frozen --inexact --no-dev --python .tools/bin/python
	.venv/bin/spark-em fit gaussian-mixture examples/data/faithful.csv --k 2 --output output/faithful

# --py-files passes a wheel on to the workers only if it is called .zip.
dist: $(READY)
	$(UV) build --quiet --wheel --clear --out-dir dist
	cp dist/*.whl dist/spark_em.zip

cluster: $(READY)
	.venv/bin/python -m cluster.local

test: $(READY)
	.venv/bin/pytest -m 'not spark and not cluster'
	.venv/bin/pytest tests/execution/test_spark.py

test-spark: $(READY)
	.venv/bin/pytest -m 'spark and not cluster' --ignore tests/execution/test_spark.py

test-connect: $(READY)
	.venv/bin/pytest --connect -m 'spark and not classic and not cluster' tests/api tests/execution tests/persistence tests/ml

test-cluster: $(READY)
	.venv/bin/pytest -m cluster

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# This needs no Docker engine.
lint-docker: .venv-docker/.ready
	.venv-docker/bin/docker-compose config --quiet

format: $(READY)
	.venv/bin/ruff check --fix .
	.venv/bin/ruff format .

reference: $(READY)
	.venv/bin/python docs/reference.py > docs/reference.md

# Some machines pin OpenBLAS to an older processor, which would handicap the peers.
bench: $(READY) .venv-onedal/.ready .venv-r/.ready
	@set -e; unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE; \
	for name in $(BENCHMARKS); do .venv/bin/python -m benchmarks.$$name; done

bench-models: $(READY) .venv-peers/.ready .venv-r/.ready
	unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE; .venv-peers/bin/python -m benchmarks.models
	unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE; NUMBA_NUM_THREADS=1 OMP_NUM_THREADS=1 .venv-peers/bin/python -m benchmarks.sequences
	.venv-peers/bin/python -m benchmarks.digits
	NUMBA_NUM_THREADS=1 .venv/bin/python -m benchmarks.grammars

bench-interfaces: $(READY) .venv-peers/.ready .venv-r/.ready
	unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE; .venv-peers/bin/python -m benchmarks.every_model $(ONLY)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

$(READY): pyproject.toml uv.lock | $(UV)
	$(UV) sync --quiet --frozen --python .tools/bin/python
	@touch $@

.venv-docker/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-docker --channel conda-forge docker-compose
	@touch $@

.venv-python%/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$*
	@touch $@

.venv-peers/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python .tools/bin/python .venv-peers
	$(UV) pip install --quiet --python .venv-peers --editable '.[connect]' girth hmmlearn nltk pomegranate pykalman statsmodels stepmix
	$(UV) pip install --quiet --python .venv-peers --no-deps mlxtend
	@touch $@

.venv-r/.ready:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-r --channel conda-forge r-base r-cluster r-lme4 r-mass r-mclust r-mlbench r-survival
	@touch $@

# oneDAL's last Python release needs an older Python and libraries than ours.
.venv-onedal/.ready: .venv-python3.12/.ready | $(UV)
	$(UV) venv --quiet --clear --python .venv-python3.12/bin/python .venv-onedal
	$(UV) pip install --quiet --python .venv-onedal daal4py==2024.7.0 'numpy==2.0.*' 'scikit-learn==1.5.*' packaging setuptools
	@touch $@
