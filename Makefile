PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
FLOORS ?= .venv-floors
NEWEST ?= .venv-newest
# One thread a worker. glibc keeps freed memory, since taking it back at every step is slow.
TESTING := OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=1000000000

.PHONY: demo test slow-tests lint docs wheel floors newest

demo: $(READY)
	$(BIN)/python examples/quickstart.py

test: $(READY)
	$(TESTING) $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The longest fits; other installations, processors, threads and forks; torchrun and torch.compile.
slow-tests: $(READY)
	$(TESTING) $(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Install a built wheel, and then the last commit by its git URL, and run the README from each.
# pip 23 refuses a git URL that names no host.
wheel: $(READY)
	rm -rf build dist
	$(BIN)/python -m build
	bash .ci/check-install "file://$$(realpath dist/*.whl)" "git+file://localhost$(CURDIR)"

# Run the tests on the oldest versions allowed.
floors: $(FLOORS)/ready
	$(TESTING) $(FLOORS)/bin/pytest -q -n 2

# The floors go in last, because pgmpy asks for a newer NumPy and tqdm. pip reports that and goes on.
$(FLOORS)/ready: pyproject.toml constraints-floors.txt
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/pip install -q $$(grep ^torch constraints-floors.txt) -e '.[dev]'
	$(FLOORS)/bin/pip install -q -r constraints-floors.txt
	touch $@

# Run the tests on the newest version of everything, as in `make newest PYTHON=python3.15`.
# Delete the environment to move on to later releases.
newest: $(NEWEST)/ready
	$(TESTING) $(NEWEST)/bin/pytest -q -n 2 --dist worksteal

$(NEWEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install -q -e '.[dev]'
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
