# These work from the checkout, and gpu-check installs nothing, so it also runs on a machine with no network.
KERNEL_PYTHON := PYTHONPATH=$(CURDIR) $(if $(wildcard $(PYTHON)),$(PYTHON),python3)
NATIVE_TESTS := tests/nms/test_suppression.py tests/nms/test_emulation.py \
	$(addprefix tests/operators/test_,proposals.py deform_conv.py roi_pooling.py cross_entropy.py fusion.py) \
	$(addprefix tests/operators/test_,winograd.py pointwise.py)
MODEL ?= runs/demo/model.safetensors

.PHONY: kernels bench-operators sanitize gpu-check

kernels:  ## rebuild what changed of the extensions, in place and without pip
	$(KERNEL_PYTHON) -m lib.compile

bench-operators: all  ## time the operators against torchvision; MODEL gives the trained RPN, and DEVICE=cuda a GPU
	$(PYTHON) tools/bench_operators.py --device $(or $(DEVICE),cpu) --model $(MODEL)

sanitize: all  ## run the C++ and the emulated CUDA under ASan and UBSan
	UPSNET_SANITIZE=1 $(PYTHON) -m tests.emulation.sanitize -q $(NATIVE_TESTS)

gpu-check: kernels  ## kernels, training, evaluation and prediction on every card; DEVICE=cpu rehearses it
	$(KERNEL_PYTHON) tools/gpu_check.py --device $(or $(DEVICE),cuda)
