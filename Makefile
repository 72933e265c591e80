PYTHON ?= python3
BIN := .venv/bin
PACKAGES := wdro_core $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
EXTENSIONS := $(patsubst %/pyproject.toml,%,$(wildcard contrib/*/pyproject.toml))
INSTALLED := .venv/installed

.PHONY: install example test test-install lint docs wheels

install: $(INSTALLED)

# One pip call takes all our packages by path, so none of their names is looked up on an index.
$(INSTALLED): pyproject.toml $(PACKAGES:%=%/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --group dev
	$(BIN)/python -m pip install --quiet --no-build-isolation \
		-e "./wdro_core[torch,sklearn,files,report,dask]" $(patsubst %,-e ./%,$(filter plugins/%,$(PACKAGES)))
	touch $@

example: $(INSTALLED)
	$(BIN)/wdro run docs/examples/schools/job.toml --overwrite

test: $(INSTALLED)
	$(BIN)/pytest -n 2

test-install: $(INSTALLED)
	$(BIN)/pytest tests/install

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict $(PACKAGES:%=%/src) $(EXTENSIONS:%=%/src)
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict
	$(BIN)/pytest -n 2 tests/docs

wheels: $(INSTALLED)
	rm -rf dist
	for package in . $(PACKAGES); do \
		$(BIN)/python -m build --quiet --no-isolation --wheel --outdir dist $$package || exit; \
	done
