# PYTHON=/path/to/python overrides the interpreter that .python-version selects.
PYTHON ?= $$(.ci/find-python "$$(cat .python-version)")
# EXTRAS=cuda13 (or cuda12) adds the GPU's libraries.
EXTRAS ?=
BIN := .venv/bin
comma := ,
extra_names = $(subst $() ,$(comma),$(strip $(filter-out base,$*) $(EXTRAS)))

.PHONY: demo test lint bench

demo: .venv/with-base$(EXTRAS)
	$(BIN)/python examples/make_demo.py demo
	$(BIN)/gpu-pe embed demo/distances.csv -k 4 -o demo/out --metadata demo/sites.csv

test: .venv/with-test$(EXTRAS)
	$(BIN)/pytest -n auto --maxprocesses 8 -m "not compiles"

lint: .venv/with-test$(EXTRAS) .venv/with-lint$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	$(BIN)/python -c "import cuda.core, numba_cuda"
	$(BIN)/pytest -n auto -m compiles

# aeon, a peer, would pin an older Numba. The two variables, where they are set, slow the peers' BLAS.
bench: .venv/with-bench$(EXTRAS)
	$(BIN)/python -m pip install --quiet --no-deps aeon
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest bench --benchmark-columns=median,iqr

.venv/pyvenv.cfg: .python-version
	@python=$(PYTHON) && "$$python" -m venv --clear .venv

.venv/with-%$(EXTRAS): pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -e ".$(if $(extra_names),[$(extra_names)])"
	touch $@
