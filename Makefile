# Each target installs what it needs into .deps/, with no root. docs/development.md describes them.

# ON, OFF, or AUTO for wherever nvcc is on PATH.
CUDA ?= AUTO
CMAKE_FLAGS ?=
# Files whose paths match this are compiled on their own, and not with the rest of their folder.
APART ?= ^$$
DEMO_PROMPT ?= a red ball moving left in the snow

DEPS := $(CURDIR)/.deps
NVCC := $(shell command -v nvcc)
ARCHIVE := upslope-linux-$(shell uname -m)
JOBS := $(shell nproc)

export PATH := $(DEPS)/bin:$(PATH)
export UPSLOPE_TEST_FLAN_T5 ?= $(DEPS)/flan-t5-small
export UPSLOPE_TEST_T5_TOKENIZER ?= $(UPSLOPE_TEST_FLAN_T5)
export UPSLOPE_TEST_SMOLLM2 ?= $(DEPS)/smollm2-135m

LIBRARIES := .deps/host/installed
ifneq ($(filter ON AUTO/%,$(CUDA) $(CUDA)$(NVCC)),)
LIBRARIES += .deps/cuda/installed
endif
BUILD_DEPS := $(LIBRARIES) .deps/bin/ffmpeg
PYTHON := .deps/reference/bin/python

.PHONY: default program all demo test test-long test-sanitize test-full test-dist test-aarch64 ci coverage lint format fixtures \
	dist wheel test-wheel check-cann bench-cpu libraries dependencies downloads fuzz clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

default: TARGETS := --target upslope_program cann_emulator
program: TARGETS := --target upslope_program
all: .deps/reference/installed
default program all: $(BUILD_DEPS)
	@cmake --preset default --log-level=NOTICE -DUPSLOPE_CUDA=$(CUDA) -DUPSLOPE_APART='$(APART)' $(CMAKE_FLAGS)
	@cmake --build --preset default -j $(JOBS) $(TARGETS)

demo: program
	build/bin/upslope generate --prompt "$(DEMO_PROMPT)" --output demo.mp4

test: all
	ctest --preset default -j $(JOBS)

test-long: all
	ctest --preset long -j $(JOBS)

test-sanitize: $(BUILD_DEPS)
	@cmake --preset sanitize --log-level=NOTICE
	@cmake --build --preset sanitize -j $(JOBS)
	ctest --preset sanitize -j $(JOBS)

# Everything, and then the suite's outside answers again as the reference gives them today.
test-full: all downloads test-sanitize test-dist test-wheel test-aarch64
	ctest --preset full -j $(JOBS)
	rm -rf build/fixtures && cp -r tests/data build/fixtures
	$(MAKE) fixtures FIXTURES=build/fixtures
	UPSLOPE_TEST_DATA=$(CURDIR)/build/fixtures ctest --preset default -j $(JOBS)
	$(PYTHON) tests/reference/check_training.py build/bin/upslope

test-dist: all
	VENDOR_LIBRARIES=0 scripts/dist build upslope-test
	tests/check-archive dist/upslope-test.tar.xz
	tests/check-install build

test-wheel: export CUDAARCHS := 80
test-wheel: wheel
	tests/check-wheel $(PYTHON) $(CURDIR)/dist/upslope-*.whl
	tests/check-wheel $(PYTHON) git+file://$(CURDIR)

# An aarch64 host has just run the whole suite itself.
ifneq ($(shell uname -m),aarch64)
test-aarch64: default .deps/aarch64/installed
	@cmake --preset aarch64 --log-level=NOTICE
	@cmake --build --preset aarch64 -j $(JOBS)
	tests/check-aarch64 build build/aarch64
endif

ci: dependencies
	PATH=$$PATH:$(DEPS)/tools/bin CMAKE_FLAGS="$(CMAKE_FLAGS)" scripts/ci/run $(CONFIG)

coverage: .deps/tools/installed
	PATH=$$PATH:$(DEPS)/tools/bin scripts/ci/merge-coverage

FIXTURES ?= tests/data
fixtures: downloads .deps/reference/installed
	$(PYTHON) tests/reference/make_fixtures.py --flan_t5 $(UPSLOPE_TEST_FLAN_T5) --output $(FIXTURES)
	$(PYTHON) tests/reference/make_tokens.py --t5_tokenizer $(UPSLOPE_TEST_FLAN_T5) --output $(FIXTURES)
	$(PYTHON) tests/reference/make_pictures.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_inputs.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_models.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_qwen_encoders.py --smollm2 $(UPSLOPE_TEST_SMOLLM2) --output $(FIXTURES)
	$(PYTHON) tests/reference/make_vaes.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_formats.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_layouts.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_loras.py --output $(FIXTURES)
	$(PYTHON) tests/reference/make_training.py --output $(FIXTURES)

FUZZ_SECONDS ?= 600
fuzz: program .deps/tools/installed
	tests/fuzz/run $(FUZZ_SECONDS) $(FUZZ_READERS)

lint: $(BUILD_DEPS) .deps/tools/installed
	@cmake --preset default -B build/lint --log-level=NOTICE -DUPSLOPE_CUDA=$(CUDA) -DUPSLOPE_APART='^$$' $(CMAKE_FLAGS)
	PATH=$(DEPS)/tools/bin:$$PATH scripts/lint

format: .deps/tools/installed
	git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cu' '*.cuh' | xargs .deps/tools/bin/clang-format -i
	.deps/tools/bin/ruff format --quiet .

dist: $(BUILD_DEPS)
	@cmake --preset release --log-level=NOTICE -DUPSLOPE_CUDA=$(CUDA) $(CMAKE_FLAGS)
	@cmake --build --preset release -j $(JOBS)
	scripts/dist build/release $(ARCHIVE)

wheel: .deps/reference/installed
	@rm -f dist/*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

check-cann: $(if $(CANN_INCLUDE),,.deps/ascend/installed)
	platforms/ascend/check/run "$(or $(CANN_INCLUDE),.deps/ascend)"

bench-cpu: program .deps/reference/installed
	$(PYTHON) bench/wan_cpu.py build/bin/upslope

clean:
	rm -rf build dist .wheel

libraries: $(LIBRARIES)

dependencies: $(BUILD_DEPS) .deps/tools/installed .deps/reference/installed downloads

downloads: .deps/flan-t5-small/installed .deps/smollm2-135m/installed

.deps/smollm2-135m/installed: | .deps/tools/installed
	.deps/tools/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json model.safetensors tokenizer.json \
		tokenizer_config.json --local-dir $(@D) --quiet
	@touch $@

.deps/flan-t5-small/installed: | .deps/tools/installed
	.deps/tools/bin/hf download google/flan-t5-small config.json model.safetensors spiece.model tokenizer.json \
		tokenizer_config.json --local-dir $(@D) --quiet
	@touch $@

# Only these programs go on PATH: the prefix has others, such as curl, that would hide the system's.
.deps/host/installed: environment.yml
	@scripts/install-environment $< $(@D)
	@mkdir -p .deps/bin && ln -sft .deps/bin $(addprefix ../host/bin/,cmake ctest ninja ccache patchelf)
	@touch $@

.deps/bin/ffmpeg: | .deps/host/installed
	@rm -f $@; if ffmpeg -hide_banner -encoders 2>/dev/null | grep -q libx264; then ln -s "$$(command -v ffmpeg)" $@; \
	else scripts/install-environment environments/media.yml .deps/media && ln -s ../media/bin/ffmpeg $@; fi

# cudnn-frontend is headers only, and is published as a wheel.
.deps/cuda/installed: | .deps/tools/installed
	.deps/tools/bin/pip install --quiet --no-deps --upgrade --root-user-action=ignore --target $(@D) \
		nvidia-cudnn-frontend==1.23.0
	@touch $@

# Only their headers are read, so one platform's wheels serve every host.
.deps/ascend/installed: | .deps/tools/installed
	.deps/tools/bin/pip install --quiet --no-deps --no-compile --upgrade --root-user-action=ignore --target $(@D) \
		--python-version 3.11 --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 \
		torch-npu==2.14.0 mindiesd==3.1.0
	@touch $@

.deps/aarch64/installed: scripts/install-aarch64 environments/aarch64.yml environment.yml
	@scripts/install-aarch64 $(@D) && touch $@

.deps/%/installed: environments/%.yml
	@scripts/install-environment $< $(@D) && touch $@
