PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PARALLEL := -n auto --maxprocesses 4 --dist worksteal
# Many tests start a process, which would otherwise compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

# The two ends of what diskreplay supports. Each gets an environment of its own inside $(VENV).
OLDEST_PYTHON := 3.10
NEWEST_PYTHON := 3.14
LIGHT_EXTRAS := gymnasium parquet images jpeg video viewer

# The core tests reach every core dependency and light extra, and leave out the slow runs that only vary our own logic.
CORE_TESTS := \
	tests/storage/test_compression.py \
	tests/storage/test_fixtures.py \
	tests/storage/test_format.py \
	tests/storage/test_hdf5.py \
	tests/storage/test_lossy_codecs.py \
	tests/store/test_store.py \
	tests/store/test_stats.py \
	tests/store/test_edits.py \
	tests/store/test_versions.py \
	tests/sampling/test_algorithms.py \
	tests/sampling/test_sampling_shapes.py \
	tests/sampling/test_where.py \
	tests/formats/test_export_readers.py \
	tests/formats/test_import_formats.py \
	tests/formats/test_lerobot.py \
	tests/tools/test_merge.py \
	tests/tools/test_viewer.py \
	tests/cli/test_cli.py \
	tests/integrations/test_gymnasium.py \
	tests/test_optional.py

.PHONY: demo test sweep oldest newest bounds lerobot lint docs wheel bench clean

# Import the demonstrations in data/, append online steps, sample both, and export the result to demo/.
demo: $(VENV)/.core
	rm -rf demo && mkdir demo
	$(BIN)/diskreplay import data/cartpole_expert.npz demo/cartpole.zarr --expert
	$(BIN)/python examples/quickstart.py demo/cartpole.zarr
	$(BIN)/diskreplay info demo/cartpole.zarr
	$(BIN)/diskreplay sample demo/cartpole.zarr --expert-ratio 0.25
	$(BIN)/diskreplay export demo/cartpole.zarr demo/cartpole.npz
	$(BIN)/diskreplay report demo/cartpole.zarr -o demo/report.html

test: $(VENV)/.test
	$(BIN)/python -m pytest $(PARALLEL) -m "not (sweep or slow)" --ignore tests/integrations/test_ray.py

# The exhaustive and the slow checks that `make test` leaves out.
# Ray's tests run alone: its cluster needs the memory, and it can end a process that has used it without a word.
sweep: $(VENV)/.test
	$(BIN)/python -m pytest $(PARALLEL) -m "sweep or slow" --ignore tests/integrations/test_ray.py
	$(BIN)/python -m pytest tests/integrations/test_ray.py

oldest newest: %: $(VENV)/.%
	$(VENV)/$@/bin/python -m pytest $(PARALLEL) -m "not sweep" $(CORE_TESTS)

# Numba checks no index unless asked. Its cache does not record that setting, so this build gets a cache of its own.
bounds: $(VENV)/.test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(abspath $(VENV))/numba-boundscheck \
		$(BIN)/python -m pytest $(PARALLEL) -m "not sweep" tests/sampling

# LeRobot itself writes what we import, reads what we export, and trains from a linked store.
lerobot: $(VENV)/.test $(VENV)/.lerobot $(VENV)/.lerobot-v2
	DISKREPLAY_LEROBOT_PYTHON=$(abspath $(VENV))/lerobot/bin/python \
	DISKREPLAY_LEROBOT_V2_PYTHON=$(abspath $(VENV))/lerobot-v2/bin/python \
		$(BIN)/python -m pytest tests/formats/test_lerobot_itself.py

# mypy checks the integrations against their libraries.
lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build the manual into site/. A broken link or a malformed docstring fails the build.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

wheel: $(VENV)/.lint
	.ci/try-wheel $(BIN)

bench: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) demo site

# An old pip cannot find a botocore that suits both s3fs and moto.
$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.torch: | $(VENV)/.core
	$(INSTALL) torch==2.13.0
	touch $@

$(VENV)/.test $(VENV)/.benchmarks: $(VENV)/.torch

# uv installs these several times as fast as pip.
$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.benchmarks: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(VENV) -e '.[$*]'
	touch $@

# Unlike pip, uv can choose the lowest version that each bound allows. The test tools come after, and may upgrade nothing.
$(VENV)/.oldest: $(VENV)/.lint
	$(BIN)/uv venv --quiet --clear --python "$$(.ci/find-python $(OLDEST_PYTHON) $(VENV))" $(VENV)/oldest
	$(BIN)/uv pip install --quiet --python $(VENV)/oldest --resolution lowest-direct \
		-r pyproject.toml $(addprefix --extra ,$(LIGHT_EXTRAS))
	$(BIN)/uv pip freeze --quiet --python $(VENV)/oldest > $(VENV)/oldest/pins.txt
	$(BIN)/uv pip install --quiet --python $(VENV)/oldest --constraint $(VENV)/oldest/pins.txt -e '.[test-core]'
	touch $@

$(VENV)/.newest: $(VENV)/.lint
	$(BIN)/uv venv --quiet --clear --python "$$(.ci/find-python $(NEWEST_PYTHON) $(VENV))" $(VENV)/newest
	$(BIN)/uv pip install --quiet --python $(VENV)/newest -r pyproject.toml $(addprefix --extra ,$(LIGHT_EXTRAS))
	$(BIN)/uv pip install --quiet --python $(VENV)/newest -e '.[test-core]'
	touch $@

# LeRobot needs Python 3.12 and other versions than ours. With conda-forge's PyTorch for the CPU it takes under 2 GB,
# and with PyPI's 6 GB.
$(VENV)/.lerobot: $(VENV)/.lint
	rm -rf $(VENV)/lerobot
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(VENV))/lerobot --channel conda-forge \
			python=3.12 'pytorch=*=cpu_generic*' 'torchvision=*=cpu*'; \
	else \
		$(BIN)/uv venv --quiet --python "$$(.ci/find-python 3.12 $(VENV))" $(VENV)/lerobot; \
	fi
	$(BIN)/uv pip install --quiet --python $(VENV)/lerobot/bin/python --excludes .ci/lerobot-excludes.txt \
		-e '.[lerobot,jpeg]' lerobot==0.7.1
	touch $@

# The last release that reads v2.1, with only what its datasets need. It reads videos through an older torchvision.
$(VENV)/.lerobot-v2: $(VENV)/.lint
	rm -rf $(VENV)/lerobot-v2
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(VENV))/lerobot-v2 --channel conda-forge \
			python=3.12 'pytorch=2.7=cpu_generic*' 'torchvision=0.22=cpu*'; \
	else \
		$(BIN)/uv venv --quiet --python "$$(.ci/find-python 3.12 $(VENV))" $(VENV)/lerobot-v2; \
	fi
	$(BIN)/uv pip install --quiet --python $(VENV)/lerobot-v2/bin/python --no-deps lerobot==0.3.3
	$(BIN)/uv pip install --quiet --python $(VENV)/lerobot-v2/bin/python \
		'torchvision==0.22.*' 'datasets<=3.6.0' 'av<16' jsonlines draccus==0.10.0 deepdiff termcolor
	touch $@
