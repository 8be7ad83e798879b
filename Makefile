PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-sb3 gpu lint install install-bench venv-with-box2d

demo: $(VENV)/installed-for-demo
	@$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

test-sb3: install
	BIN=$(abspath $(BIN)) .ci/sb3

# It installs nothing, so it needs no network. Without a venv it uses PYTHON as it is.
gpu: RUN = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs a CUDA GPU, and torch finds none.")'
	NUMBA_BOUNDSCHECK=0 $(RUN) -m pytest -q tests/test_gpu.py
	MUJOCO_GL=$${MUJOCO_GL:-egl} $(RUN) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

install: $(VENV)/installed

# dm-control asks for labmaze, which has no wheels for this Python, and which its control suite does not use.
install-bench: install
	@$(INSTALL) --editable ".[bench]"
	@$(INSTALL) --no-deps dm-control

# Box2D has no wheels for this Python. Its build needs a C++ compiler, and swig without declaring it.
venv-with-box2d:
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) setuptools swig
	@PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation box2d-py

$(VENV)/installed: pyproject.toml constraints.txt
	@echo "Installing the library and its development tools into $(VENV)."
	@$(MAKE) --no-print-directory venv-with-box2d
	@$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/installed-for-demo

# The demo's progress bar needs rich.
$(VENV)/installed-for-demo: pyproject.toml constraints.txt
	@echo "Installing the library, PyTorch and the Atari games into $(VENV). This can take a few minutes."
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) --editable ".[atari]" rich
	@touch $@
