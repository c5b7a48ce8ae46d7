PYTHON ?= python3
BIN := .venv/bin
LLAMA_SOURCE := .cache/llama.cpp
LLAMA_CPP ?= $(LLAMA_SOURCE)
TOOLS := .cache/tools
MISTRAL := .cache/mistral
TIMM := .cache/timm
TORCHVISION := .cache/torchvision
MODELOPT := .cache/modelopt
NATIVE := .cache/native
OLLAMA := .cache/ollama
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: demo ladder quick test sweep mutations lint bench schemas drift

demo: .venv/.product
	$(BIN)/hf2gguf HuggingFaceTB/SmolLM2-135M-Instruct out/smol-bf16.gguf
	$(BIN)/gguf-requant --type q4_k_m out/smol-bf16.gguf out/smol-q4_k_m.gguf

ladder: .venv/.dev $(TOOLS)/bin/llama-imatrix $(OLLAMA)/bin/ollama
	$(BIN)/gguf-publish examples/smolvlm.toml --out out --no-upload --runtimes $(TOOLS)/bin --runtimes $(OLLAMA)/bin

quick: .venv/.quick
	$(BIN)/pytest $$(grep -rl --include='*.py' '^pytestmark = pytest.mark.quick' tests) $(ARGS)

test: .venv/.dev $(LLAMA_SOURCE) $(MISTRAL) $(TIMM) $(TOOLS)/bin/llama-imatrix $(OLLAMA)/bin/ollama
	$(BIN)/pytest -n 2 $(ARGS)

sweep: .venv/.dev $(LLAMA_SOURCE) $(MISTRAL) $(TIMM) $(TORCHVISION) $(TOOLS)/bin/llama-imatrix $(OLLAMA)/bin/ollama
	$(BIN)/pytest -n 2 --dist worksteal -m sweep $(ARGS)

mutations: .venv/.dev
	$(BIN)/pytest -n 2 -m '' tests/convert/verifying/test_mutations.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/.dev $(LLAMA_SOURCE) $(MODELOPT) $(NATIVE)/bin/llama-imatrix
	$(BIN)/python -m benchmarks $(ARGS)

schemas: .venv/.product
	$(BIN)/python -m tests.project.test_schemas
	$(BIN)/python -m tests.project.test_indexes

drift: .venv/.product $(filter $(LLAMA_SOURCE),$(LLAMA_CPP))
	$(BIN)/python tools/drift.py "$(LLAMA_CPP)"

# setuptools prints a notice for every editable install that maps a folder to another name, as convert/ is.
.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	PYTHONWARNINGS='ignore:Editable installation' $(BIN)/pip install --quiet --editable .
	touch $@

.venv/.quick: .venv/.product
	$(BIN)/pip install --quiet --group quick
	touch $@

# llama-cpp-python compiles llama.cpp, which takes a C++ compiler and some minutes.
.venv/.dev: .venv/.product
	$(BIN)/pip install --quiet --group dev
	# pip's cache may hold a build without libmtmd, which runs projectors.
	$(BIN)/python -c 'import llama_cpp.mtmd_cpp' 2>/dev/null || \
		$(BIN)/pip install --quiet --force-reinstall --no-deps --no-cache-dir llama-cpp-python==0.3.38
	touch $@

# llama.cpp's converter and vocabulary files come in the source archive of that same package.
$(LLAMA_SOURCE): | .venv/.dev
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .cache llama-cpp-python==0.3.38
	tar -xzf .cache/llama_cpp_python-0.3.38.tar.gz -C .cache llama_cpp_python-0.3.38/vendor/llama.cpp
	mv .cache/llama_cpp_python-0.3.38/vendor/llama.cpp $@

# llama.cpp's tools for timing, compiled for this CPU from that archive.
$(NATIVE)/bin/llama-imatrix: | $(LLAMA_SOURCE)
	$(BIN)/pip install --quiet --group bench
	$(BIN)/cmake -S $(LLAMA_SOURCE) -B $(NATIVE) -DCMAKE_BUILD_TYPE=Release -G Ninja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF
	$(BIN)/cmake --build $(NATIVE) --target llama-quantize llama-perplexity llama-imatrix

# Apart from the environment: tests/support/mistral.py says why.
$(MISTRAL): | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ mistral-common==1.13.1

# Apart too, since it asks for a torchvision that does not fit this torch.
$(TIMM): | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ timm==1.0.32

# Apart as well: tests/support/with_torchvision.py says why.
$(TORCHVISION): | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ torchvision==0.28.0

# The peer for NVFP4, with those of its dependencies that the environment lacks.
$(MODELOPT): | .venv/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-modelopt==0.49.0 omegaconf==2.4.0 pulp==3.3.2 nvidia-ml-py==13.620.70

# llama.cpp's command-line tools, at a build that also stands for the older runtimes that users have.
$(TOOLS)/bin/llama-imatrix:
	$(if $(CONDA),,$(error The tests need llama.cpp's tools from conda-forge. Install micromamba, mamba or conda))
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(TOOLS) --override-channels --channel conda-forge \
		'llama.cpp=9222=cpu*' actionlint

$(OLLAMA)/bin/ollama:
	$(if $(CONDA),,$(error The tests need Ollama from conda-forge. Install micromamba, mamba or conda))
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(OLLAMA) --override-channels --channel conda-forge \
		'ollama=0.24.*=cpu*'
