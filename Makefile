# Each target makes the environments that it needs. Benchmarks read their data from ONNXLOSS_DATA.
PYTHON ?= python3
VENV ?= .venv
TRAIN ?= .venv-train
CUDA ?= .venv-cuda
OPTIMUM ?= .venv-optimum
GENAI ?= .venv-genai
LOWEST ?= .venv-lowest
NATIVE ?= .venv-cpp
LLAMA_SERVER ?= .venv-llama-server
VULKAN ?= .venv-vulkan
JOBS ?= 2
STANDIN = build/standin
OPENVINO = build/openvino
HEADERS = build/headers
KERNELS = build/kernels.ready
# With QUICK=1, test-docs and test-install run the part that CI does.
ONLY_QUICK = $(if $(QUICK),and quick)
SLOW = slow and not (long or train or large)
comma = ,
# The tests read its chat templates, and compare with its DPO trainer.
TEMPLATES = --quiet --no-compile --no-deps trl==1.20.0
# Mesa's software driver runs WebGPU's shaders on the CPU. To use a real GPU, pass SOFTWARE_GPU= to make.
SOFTWARE_GPU = $(VULKAN)/.ready
ON_WEBGPU = $(if $(SOFTWARE_GPU),ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 LD_PRELOAD=$(abspath $(VULKAN))/lib/libvulkan.so.1 \
	VK_ICD_FILENAMES=$(abspath $(VULKAN))/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json)
SENTENCE = here is an example of gpt2 model

export OPTIMUM_PYTHON = $(abspath $(OPTIMUM))/bin/python
export GENAI_PYTHON = $(abspath $(GENAI))/bin/python
export ONNXLOSS_PYTHON = $(abspath $(VENV))/bin/python
BENCH = PYTHONPATH=tests $(VENV)/bin/python -m benchmarks

# $(call environment,FOLDER,PACKAGES)
environment = $(PYTHON) -m venv $(1) && $(1)/bin/pip install --quiet --no-compile -c constraints.txt $(2) && touch $@

.PHONY: demo test test-slow test-long kernels headers standin openvino lint test-train test-cuda test-cuda-here test-webgpu test-lowest test-makers \
	test-install test-docs test-tokenizers test-large test-8b test-deploy lint-workflow \
	bench bench-more bench-memory bench-int8 bench-precisions bench-quantised bench-serve bench-train bench-dry-run architectures architectures-webgpu reproduce

demo: $(VENV)/.demo
	$(VENV)/bin/onnxloss export gpt2
	$(VENV)/bin/onnxloss perplexity gpt2-onnx --text "$(SENTENCE)"
	$(VENV)/bin/onnxloss check gpt2-onnx

test: $(VENV)/.dev $(KERNELS)
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(JOBS) --dist worksteal

test-slow: $(VENV)/.dev $(KERNELS)
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(JOBS) --dist worksteal -m "$(SLOW)"

test-long: $(VENV)/.dev $(KERNELS)
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(JOBS) --dist worksteal -m long

# mypy finds packages by their folders, so it gets the tree as it is installed.
lint: $(VENV)/.dev
	$(VENV)/bin/clang-format --dry-run --Werror onnxloss/kernels/*.[ch] tests/kernels/*.c
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -Rp onnxloss build/typed && cp -Rp exporters build/typed/onnxloss
	cd build/typed && $(abspath $(VENV))/bin/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache onnxloss

test-train: $(TRAIN)/.ready $(VENV)/.demo
	OMP_NUM_THREADS=1 $(TRAIN)/bin/pytest -q -n $(JOBS) -m train tests/training tests/store/test_released.py tests/test_examples.py

# If $(PYTHON) has onnxruntime-gpu, nothing is installed and no network is needed. The tests then run on a copy of the
# tree as it would be installed.
test-cuda:
	if $(PYTHON) -c 'import onnxruntime as ort; exit("CUDAExecutionProvider" not in ort.get_available_providers())' 2>/dev/null; \
	then $(MAKE) test-cuda-here; \
	else $(MAKE) $(CUDA)/.ready && $(MAKE) test-cuda-here PYTHON=$(CUDA)/bin/python; fi

test-cuda-here: export PYTHONPATH := $(abspath build/cuda):$(abspath tests)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-cuda-here: export HF_HUB_OFFLINE = 1
test-cuda-here:
	rm -rf build/cuda && mkdir -p build/cuda && cp -R onnxloss benchmarks build/cuda && cp -R exporters build/cuda/onnxloss
	$(PYTHON) -P -c 'import gguf, hypothesis, lazy_loader, loky, msgspec, onnxscript, pytest, transformers, typer, xdist'
	$(PYTHON) -P -c 'import torch; exit(0 if torch.cuda.is_available() else "This PyTorch cannot use a GPU.")'
	$(PYTHON) -P -m onnxloss doctor
	OMP_NUM_THREADS=2 $(PYTHON) -P -m pytest -q -n $(JOBS) -m cuda tests/runtime/backends/test_cuda.py tests/runtime/backends/test_on_a_device.py
	$(PYTHON) -P -m benchmarks.cuda

test-webgpu: $(VENV)/.dev $(SOFTWARE_GPU)
	OMP_NUM_THREADS=1 $(ON_WEBGPU) $(VENV)/bin/pytest -q -n $(JOBS) --dist worksteal -m webgpu tests/runtime/backends

test-lowest: $(LOWEST)/.ready
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest -q -n $(JOBS) --dist worksteal
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest -q -n $(JOBS) --dist worksteal -m "$(SLOW)"

test-makers: $(VENV)/.dev $(OPTIMUM)/.ready $(GENAI)/.ready
	$(VENV)/bin/pytest -q -m makers tests/test_makers.py

test-install: $(VENV)/.dev
	$(VENV)/bin/pytest -q -m "install $(ONLY_QUICK)" tests/test_install.py

test-docs: $(VENV)/.dev $(TRAIN)/.ready
	TRAIN_PYTHON=$(abspath $(TRAIN))/bin/python $(VENV)/bin/pytest -q -m "docs $(ONLY_QUICK)" tests/test_docs.py

test-tokenizers: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(JOBS) --hypothesis-profile long tests/scoring/text/test_tokenizers.py

test-large: $(VENV)/.dev
	$(VENV)/bin/pytest -q -m large tests/test_real_models.py tests/checks/parity/test_ties.py tests/scoring/tasks/test_real_tasks.py
	$(BENCH).large 1.1b

# It needs llama-quantize on PATH.
test-8b: $(VENV)/.dev
	$(BENCH).large 8b
	$(BENCH).large 8b-compare

# It needs Node.js, micromamba, a C++ compiler and Chromium on PATH.
test-deploy: $(VENV)/.dev $(NATIVE)/.ready examples/javascript/node_modules/.ready examples/browser/node_modules/.ready
	ONNXRUNTIME_PREFIX=$(abspath $(NATIVE)) $(VENV)/bin/pytest -q -m deploy tests/test_deploy.py

.PHONY: test-windows test-arm

# It needs x86-64 Linux with micromamba, Wine and GNU ld on PATH. On Debian: apt install wine wine64 binutils
test-windows: $(VENV)/.dev build/windows/.ready
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -m windows tests/platforms

# It needs micromamba and qemu-aarch64-static on PATH. On Debian: apt install qemu-user-static
test-arm: $(VENV)/.dev build/arm/.ready
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -m arm tests/platforms

build/windows/.ready build/arm/.ready: pyproject.toml constraints.txt tests/platforms/set_up.py | $(VENV)/.dev
	$(VENV)/bin/python tests/platforms/set_up.py $(notdir $(@D)) $(@D) && touch $@

lint-workflow:
	actionlint examples/parity-workflow.yml

bench: $(VENV)/.bench $(OPTIMUM)/.ready
	$(BENCH).memory
	$(BENCH).graphs
	$(BENCH).footprint
	$(BENCH).speed gpt2 long pairs paragraphs choices

bench-more: $(VENV)/.bench
	$(BENCH).speed HuggingFaceTB/SmolLM2-360M long
	$(BENCH).speed heads-of-128 long
	$(BENCH).kernels
	$(BENCH).wide
	$(BENCH).generation
	$(BENCH).arrays
	$(BENCH).recurrent
	$(BENCH).other_tasks
	$(BENCH).classifiers
	$(BENCH).files

bench-memory: $(VENV)/.dev
	$(BENCH).memory

bench-int8: $(VENV)/.dev
	$(BENCH).int8

bench-precisions: $(VENV)/.dev
	$(BENCH).precisions

# It needs llama-quantize and llama-perplexity on PATH.
bench-quantised: $(VENV)/.dev
	$(BENCH).quantised

bench-serve: $(VENV)/.dev $(LLAMA_SERVER)/.ready
	LLAMA_SERVER_PYTHON=$(abspath $(LLAMA_SERVER))/bin/python $(BENCH).serving speed memory

bench-train: $(TRAIN)/.ready
	PYTHONPATH=tests $(TRAIN)/bin/python -m benchmarks.training

bench-dry-run: $(VENV)/.dev $(STANDIN)/.ready
	$(BENCH).dry_run

architectures: $(VENV)/.dev
	$(BENCH).architectures

architectures-webgpu: $(VENV)/.dev $(SOFTWARE_GPU)
	PROVIDER=webgpu $(ON_WEBGPU) $(BENCH).architectures

reproduce: $(VENV)/.dev
	$(BENCH).reproduce

kernels: $(KERNELS)

# An install builds them too. This is for after their sources have changed.
$(KERNELS): $(wildcard onnxloss/kernels/*.[ch]) | $(VENV)/.dev
	$(VENV)/bin/python -m onnxloss.kernels.build && mkdir -p build && touch $@

headers: $(HEADERS)/.ready

$(HEADERS)/.ready:
	micromamba create --yes --quiet --no-deps --prefix $(abspath $(HEADERS)) --override-channels -c conda-forge onnxruntime-cpp && touch $@

standin: $(STANDIN)/.ready

openvino: $(OPENVINO)/.ready

# Tests put one of these folders on the path. With its metadata, the wheel would count as a second ONNX Runtime.
$(OPENVINO)/.ready: | $(VENV)/.dev
	rm -rf $(OPENVINO)
	$(VENV)/bin/pip install --quiet --no-deps --target $(OPENVINO)/plugin "onnxruntime-ep-openvino==1.8.*"
	$(VENV)/bin/pip install --quiet --no-deps --target $(OPENVINO)/wheel "onnxruntime-openvino==1.24.*"
	rm -r $(OPENVINO)/wheel/*.dist-info && touch $@

# Without its dependencies, since the real CUDA libraries would be loaded in place of the stand-in.
$(STANDIN)/.wheels: | $(VENV)/.dev
	rm -rf $(STANDIN)
	$(VENV)/bin/pip install --quiet --no-deps --target $(STANDIN)/wheel "onnxruntime-gpu==1.32.*"
	$(VENV)/bin/pip install --quiet --no-deps --target $(STANDIN)/headers "nvidia-cuda-runtime==13.*" "nvidia-cuda-crt==13.*"
	touch $@

$(STANDIN)/.ready: $(STANDIN)/.wheels tests/standin/standin.c tests/standin/build.py
	$(VENV)/bin/python tests/standin/build.py $(STANDIN) && touch $@

$(VENV)/.demo: pyproject.toml constraints.txt
	$(call environment,$(VENV),-e ".[cpu]")

$(VENV)/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install $(TEMPLATES)
	$(call environment,$(VENV),-e ".[dev]") $(VENV)/.demo

# OpenVINO and its quantiser come without their dependencies, since one of those sends telemetry. The others are listed.
# llama.cpp is compiled for this processor, which takes a C++ compiler and several minutes.
$(VENV)/.bench: export CMAKE_ARGS = -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF
$(VENV)/.bench: $(VENV)/.dev
	$(VENV)/bin/pip install --quiet --no-compile --no-deps openvino nncf
	$(call environment,$(VENV),ctranslate2 llama-cpp-python networkx ninja pydot scikit-learn scipy tabulate)

$(TRAIN)/.ready: pyproject.toml constraints.txt
	$(call environment,$(TRAIN),-e ".[train$(comma)test]")

$(CUDA)/.ready: pyproject.toml constraints.txt
	$(call environment,$(CUDA),-e ".[gpu$(comma)test]")

$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LOWEST) && $(LOWEST)/bin/pip install $(TEMPLATES)
	$(LOWEST)/bin/pip install --quiet --no-compile -e ".[dev]" \
		$$($(PYTHON) tests/support/lowest.py runtime export) && touch $@

$(OPTIMUM)/.ready:
	$(call environment,$(OPTIMUM),torch accelerate onnxruntime optimum-onnx)

$(GENAI)/.ready:
	$(call environment,$(GENAI),torch transformers onnx onnx-ir onnxruntime-genai)

$(NATIVE)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(NATIVE)) --override-channels -c conda-forge onnxruntime-cpp && touch $@

$(LLAMA_SERVER)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA_SERVER)) --override-channels -c conda-forge \
		"llama.cpp=*=cpu*" llama-cpp-python python=3.11 && touch $@

$(VULKAN)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(VULKAN)) --override-channels -c conda-forge mesa-lavapipe libvulkan-loader && touch $@

examples/%/node_modules/.ready: examples/%/package.json
	cd examples/$* && npm install --silent --no-package-lock --no-audit
	touch $@
