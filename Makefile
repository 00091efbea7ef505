PYTHON ?= python$(shell cat .python-version)
DEMO := .venv-demo
DEV := .venv
UV := .venv-uv
# Work stealing keeps a module's tests in one process, where they share fixtures and compiled networks.
PYTEST := $(DEV)/bin/pytest --dist worksteal

# Worker processes and the tests' subprocesses would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast pytest lint format installs

demo: $(DEMO)/.installed
	$(DEMO)/bin/python examples/mountain_car.py
	$(DEMO)/bin/python examples/two_demonstrations.py

# The linters run beside pytest. Both run to completion, and a failure of either fails the target.
test: $(DEV)/.installed
	@$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

test-fast: $(DEV)/.installed
	$(PYTEST) -n 2 -m 'not slow' $(ARGS)

pytest: $(DEV)/.installed
	$(PYTEST) -n auto --maxprocesses 4 $(ARGS)

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

format: $(DEV)/.installed
	$(DEV)/bin/ruff check --fix .
	$(DEV)/bin/ruff format .

installs:
	$(PYTHON) -m venv $(UV)
	$(UV)/bin/pip install --quiet --constraint constraints.txt uv
	$(UV)/bin/python benchmarks/installs.py $(ARGS)

# pip compiles bytecode on one core, and for each library's own tests too, so compileall does it instead.
$(DEMO)/.installed: TARGET := .
$(DEV)/.installed: TARGET := .[dev]
%/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear $*
	$*/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '$(TARGET)'
	-$*/bin/python -W ignore -m compileall -qq -j 0 -x '/(tests?|rllib)/' $*/lib
	touch $@
