# Everything installs into the active environment, or else into .venv.
ENV := $(or $(VIRTUAL_ENV),$(filter-out $(CONDA_PREFIX_1) $(CONDA_EXE:/bin/conda=),$(CONDA_PREFIX)),$(CURDIR)/.venv)
PYTHON := $(ENV)/bin/python
export PATH := $(ENV)/bin:$(PATH)

.PHONY: all horovod demo test test-training test-rest test-slow lint clean

all: $(PYTHON)  ## build the kernels and install the package
	$(PYTHON) -m pip install --quiet --editable '.[dev]'

$(PYTHON):
	python3 -m venv $(ENV)

horovod: all  ## the same, plus Horovod
	$(PYTHON) tools/install_horovod.py

demo: horovod  ## train on two ranks on generated scenes, score unseen ones and draw them
	$(PYTHON) tools/demo.py

test: horovod  ## in two halves side by side, as the training tests spend much of their time waiting
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-training test-rest

test-training:
	$(PYTHON) -m pytest tests/training

test-rest:
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest --ignore=tests/training

test-slow: horovod  ## the soak and overfitting tests
	$(PYTHON) -m pytest -m slow

lint: all
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

clean:
	rm -rf build dist *.egg-info
	find upsnet -name '*.so' -delete

include lib/kernels.mk
