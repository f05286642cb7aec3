# Everything installs into the active environment, or else into .venv.
ENV := $(or $(VIRTUAL_ENV),$(filter-out $(CONDA_PREFIX_1) $(CONDA_EXE:/bin/conda=),$(CONDA_PREFIX)),$(CURDIR)/.venv)
PYTHON := $(ENV)/bin/python
export PATH := $(ENV)/bin:$(PATH)

.PHONY: all horovod demo test-tools test test-slow lint bench bench-export bench-tiles clean

all: $(PYTHON)  ## build the kernels and install the package
	$(PYTHON) -m pip install --quiet --editable '.[dev]'

$(PYTHON):
	python3 -m venv $(ENV)

horovod: all  ## the same, plus Horovod
	$(PYTHON) tools/install_horovod.py

demo: horovod  ## train on two ranks on generated scenes, score unseen ones and draw them
	$(PYTHON) tools/demo.py

test-tools: horovod
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable '.[dev,test,onnx,timm]'

# A worker that runs out of tests takes over some of another's, so every core is busy to the end.
test: test-tools  ## all but the slow tests
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

test-slow: test-tools  ## soak, overfitting, the GPU rehearsal, the kernels' barrier mutations and Inductor
	$(PYTHON) -m pytest -m slow

lint: all
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(ENV)/bin/lint-imports --no-cache
	$(PYTHON) -m mypy

# WEIGHTS is a trained small_r18; without it, one is trained for a minute. DATA replaces its data in bench-export.
bench: bench-operators bench-export bench-tiles  ## the figures of docs/performance.md

bench-export: all
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable '.[onnx]'
	$(PYTHON) tools/bench_deployment.py $(addprefix --weights ,$(WEIGHTS)) $(addprefix --data ,$(DATA))

bench-tiles: all
	$(PYTHON) tools/bench_tiles.py $(addprefix --weights ,$(WEIGHTS))

clean:
	rm -rf build dist *.egg-info
	find upsnet -name '*.so' -delete

include lib/kernels.mk
