# Everything installs into the active environment, or else into .venv.
ENV := $(or $(VIRTUAL_ENV),$(filter-out $(CONDA_PREFIX_1) $(CONDA_EXE:/bin/conda=),$(CONDA_PREFIX)),$(CURDIR)/.venv)
PYTHON := $(ENV)/bin/python
export PATH := $(ENV)/bin:$(PATH)

EXTRAS := dev
TEST_EXTRAS := dev,test,onnx,boxes,timm,serve,cvat
WHEEL_TOOLS := $(CURDIR)/build/wheel-tools/bin

.PHONY: all wheel deploy-wheel horovod demo test-tools test test-slow lint bench bench-export bench-tiles clean

all: $(PYTHON)  ## build the kernels and install the package
	$(PYTHON) -m pip install --quiet --editable '.[$(EXTRAS)]'

$(PYTHON):
	python3 -m venv $(ENV)

# These two install nothing into the environment. Naming the compiler makes the lack of one an error.
wheel: SOURCE := .
deploy-wheel: SOURCE := deploy
wheel deploy-wheel: $(WHEEL_TOOLS)/auditwheel  ## a wheel with the kernels inside, in dist/; one without torch, in dist/deploy/
	rm -rf build/$@
	CXX="$${CXX:-c++}" $(WHEEL_TOOLS)/python -m pip wheel --quiet --no-deps --wheel-dir build/$@ ./$(SOURCE)
	PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair --wheel-dir dist/$(SOURCE) build/$@/*.whl

$(WHEEL_TOOLS)/auditwheel:
	python3 -m venv build/wheel-tools
	$(WHEEL_TOOLS)/python -m pip install --quiet auditwheel patchelf

horovod: all  ## the same as `all`, plus Horovod
	$(PYTHON) tools/install_horovod.py

demo: horovod  ## train on two ranks on generated scenes, score unseen ones and draw them
	$(PYTHON) tools/demo.py

test-tools: horovod
	$(PYTHON) -m pip install --quiet --no-build-isolation --editable '.[$(TEST_EXTRAS)]'

# A worker that runs out of tests takes over some of another's, so every core is busy to the end.
test: test-tools  ## all but the slow tests
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

test-slow: test-tools  ## soak, overfitting, the wheels, the GPU rehearsal, the kernels' barrier mutations and Inductor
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
	rm -rf build dist *.egg-info deploy/build deploy/*.egg-info
	find upsnet -name '*.so' -delete

include lib/kernels.mk
