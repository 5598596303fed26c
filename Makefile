PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export WANDB_MODE := offline
export WANDB_ERROR_REPORTING := false
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install demo test pytest lint format bench waits season gpu full-size table adaptation labelling streaming

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib  # on every core, where pip uses one
	touch $@

demo: install
	$(BIN)/sedfbda demo --output runs/demo

test: install
	$(MAKE) --jobs 2 lint pytest

pytest: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# make bench ARGS="steps"
bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

# make waits ARGS="evaluate check/large --against OTHER_CHECKOUT"
waits: install
	$(BIN)/python -m benchmarks.waits $(ARGS)

# make season ARGS="surveys listen"
season: install
	$(BIN)/python -m benchmarks.season $(ARGS)

gpu: install
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# make full-size SOUNDBANK=soundbank
full-size: install
	$(BIN)/python -m benchmarks.full_size $(SOUNDBANK) $(ARGS)

# make adaptation VOICES=voices SOUNDBANK=soundbank ARGS="--jobs 2"
adaptation: install
	$(BIN)/python -m benchmarks.adaptation $(VOICES) $(SOUNDBANK) $(ARGS)

# make table DATA=DESED ARGS="--config cpu.yaml"
table: install
	$(BIN)/python -m benchmarks.table $(DATA) $(ARGS)

# make labelling SOUNDBANK=soundbank ARGS="--jobs 2"
labelling: install
	$(BIN)/python -m benchmarks.labelling $(SOUNDBANK) $(ARGS)

# make streaming SOUNDBANK=soundbank MODELS="runs/0 runs/1 runs/2"
streaming: install
	$(BIN)/python -m benchmarks.streaming $(SOUNDBANK) $(MODELS) $(ARGS)
