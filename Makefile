# Each target sets up the Python packages and builds that it needs, in $(VENV) and build/. ARGS goes to its main command.

VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
WERROR ?= OFF
# One in this many conformance tests runs on each GPU backend, other build and narrower instruction set.
SAMPLE ?= 10
# test-install is about packaging, so it compiles only these instruction sets. Empty means all.
SETS ?= scalar

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP_INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
PYTEST := "$(BIN)/python" -m pytest
# The backends' Python counts too: the native module holds a digest of it, under which timings are cached.
NATIVE_SOURCES := CMakeLists.txt $(shell find runtime/native -type f) $(shell find runtime/shunter/_backends -name '*.py')

.PHONY: help serve dev test test-drivers test-shim test-gpu test-native test-install test-slow test-wheel test-images test-full
.PHONY: lint bench models shaders functions
.NOTPARALLEL:

help: ## Lists the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

serve: $(VENV)/.shunter $(VENV)/.extras ## Starts the service, with the extras for ONNX, plots and the GPUs that are here
	"$(BIN)/shunter" serve $(ARGS)

dev: $(VENV)/.shunter $(VENV)/.dev $(VENV)/.exporter ## Sets up what the tests need

test: dev ## Runs the tests, with the conformance suite on the CPU's backends
	$(PYTEST) --backends='cpu/*' --sample=$(SAMPLE) $(ARGS)

test-drivers: dev ## Runs the conformance suite on Vulkan and OpenCL (.ci/run lists the software drivers)
	$(PYTEST) tests/conformance --backends='vulkan:*,opencl:*' --sample=$(SAMPLE) $(ARGS)

test-shim: dev ## Runs the conformance suite on the CUDA kernels, compiled for the CPU
	$(PYTEST) tests/conformance --cuda-shim --sample=$(SAMPLE) $(ARGS)

test-gpu: ## Builds, tests and times it on an NVIDIA card, with the packages that are there, and writes a report
	$(PYTHON) scripts/check_on_gpu.py $(ARGS)

test-native: dev ## Runs the kernels under sanitizers and QEMU (.ci/run lists the packages)
	$(PYTEST) -m native tests/native
	$(PYTEST) tests/conformance --builds=all --sample=$(SAMPLE) $(ARGS)

test-install: $(VENV)/.tools ## Installs the last commit from a git URL, and runs it outside the checkout
	SKBUILD_CMAKE_DEFINE=SHUNTER_SETS=$(SETS) .ci/check-install.sh "$(BIN)/python" git

test-slow: dev models ## Runs the tests that take gigabytes or minutes
	$(PYTEST) --backends='cpu/*' -m "slow and not native" $(ARGS)

test-wheel: $(VENV)/.created ## Builds a wheel through an sdist, and uses it on another version of Python
	.ci/check-install.sh "$$(.ci/other-python.sh "$(BIN)/python")" wheel

test-images: ## Builds the container images and tries each (docker/check.sh lists what that needs)
	docker/check.sh $(ARGS)

test-full: dev models ## Runs all of those but test-gpu at full length, two at a time
	SAMPLE=1 SETS= .ci/side-by-side.sh 'test-slow ARGS=--hypothesis-profile=full' 'test ARGS=--hypothesis-profile=full' \
		test-drivers test-native test-shim test-images test-wheel test-install

lint: dev ## Checks style, types, imports and the Dockerfile
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/hadolint" docker/Dockerfile

bench: $(VENV)/.shunter $(VENV)/.bench $(VENV)/.llama models ## Compares Shunter with its peers, and rewrites docs/performance.md
	"$(BIN)/python" -m benchmarks $(or $(ARGS),--write)

models: $(VENV)/.shunter $(VENV)/.exporter ## Exports the public models that benchmarks and slow tests use, as ONNX (1.4 GB)
	PYTHONPATH="$(VENV)/exporter" "$(BIN)/python" -m benchmarks.models.files

shaders: $(VENV)/.shunter ## Compiles Vulkan's kernels to shaders/spirv (Debian: apt install glslang-tools)
	"$(BIN)/python" -m shunter._backends.vulkan.spirv

functions: dev ## Writes the typed functions and the manual's list of ops from the ops' definitions
	"$(BIN)/python" scripts/write_functions.py
	"$(BIN)/python" scripts/write_op_list.py

# The items of a list in pyproject.toml, one on each line.
listed = "$(BIN)/python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Shunter needs Python 3.11 or later; install it, or give PYTHON=path." >&2; exit 1; }
	@$${CXX:-c++} --version >/dev/null 2>&1 || { \
		echo "Shunter needs a C++20 compiler; install one (Debian: apt install g++), or give CXX=path." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null || { \
		echo "Shunter needs Python's venv module and headers (Debian: apt install python3-venv python3-dev)." >&2; exit 1; }
	$(PYTHON) -m venv "$(VENV)"
	@touch $@

$(VENV)/.tools: $(VENV)/.created pyproject.toml
	@$(call listed,["build-system"]["requires"]) > $@.txt
	$(PIP_INSTALL) -r $@.txt cmake ninja
	@touch $@

# Without build isolation the build folder stays valid, so only what changed is compiled again.
$(VENV)/.shunter: $(VENV)/.tools $(NATIVE_SOURCES)
	@echo "Compiling the kernels; the first time takes a few minutes."
	$(PIP_INSTALL) --no-build-isolation --editable . \
		--config-settings=build-dir='build/editable-{wheel_tag}' --config-settings=cmake.define.SHUNTER_WERROR=$(WERROR)
	@"$(BIN)/python" -m compileall -q runtime/shunter service
	@touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	@$(call listed,["dependency-groups"]["dev"]) > $@.txt
	$(PIP_INSTALL) -r $@.txt
	@touch $@

# A missing extra is no reason not to serve: /devices says what is unavailable.
$(VENV)/.extras: $(VENV)/.created pyproject.toml
	@for extra in onnx plot $$(scripts/gpu-extras.sh); do \
		echo "Installing the $$extra extra."; \
		$(call listed,["project"]["optional-dependencies"]["'$$extra'"]) > $@.txt && $(PIP_INSTALL) -r $@.txt || failed=1; \
	done; test -n "$$failed" || touch $@

# Alone and by its version, or else pip may fetch its CUDA libraries too.
$(VENV)/.torch: $(VENV)/.created
	$(PIP_INSTALL) torch==2.13.0
	@touch $@

# In a folder of their own, since transformers needs an older tokenizers than the examples do.
$(VENV)/.exporter: $(VENV)/.torch
	$(PIP_INSTALL) --upgrade --target "$(VENV)/exporter" --no-warn-conflicts transformers onnxscript
	@touch $@

# Built for this processor, which takes five minutes; a portable build is several times slower, and no fair peer.
$(VENV)/.llama: $(VENV)/.tools
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PIP_INSTALL) --no-binary llama-cpp-python llama-cpp-python gguf
	@touch $@

# OpenVINO comes alone, since it would bring a package that reports its use.
$(VENV)/.bench: $(VENV)/.torch pyproject.toml
	@$(call listed,["project"]["optional-dependencies"]["bench"]) > $@.txt
	$(PIP_INSTALL) -r $@.txt
	$(PIP_INSTALL) --no-deps openvino
	@touch $@
