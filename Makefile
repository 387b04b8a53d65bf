PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
TOOLS := .tools
NODE := $(TOOLS)/pi/node_modules/node/bin/node
NPM := npm install --silent --no-audit --no-fund --no-package-lock
# A command to run the integration tests under, such as one that takes the network away.
ISOLATE ?=

.PHONY: demo test slow lint lowest integration bench wheelhouse clean

demo: $(VENV)/.base
	$(BIN)/replay demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 6 -m 'not slow'

# The other cases of each test, and the longest tests.
slow: $(VENV)/.dev
	$(BIN)/pytest -n 4 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Tests that use each dependency, with the lowest versions that pyproject.toml allows.
lowest: $(TOOLS)/lowest/.done
	$(TOOLS)/lowest/bin/pytest -n 4 --cold $(patsubst %,tests/test_%.py,encoding look_back otlp redaction released)

# Needs npm, and chromium on PATH. As root, also cron and faketime.
integration: $(VENV)/.dev $(VENV)/.integration $(TOOLS)/pi/.done $(TOOLS)/omp/.done $(TOOLS)/phoenix/.done \
		$(TOOLS)/mlflow/.done wheelhouse
	$(NODE) $(TOOLS)/pi/node_modules/typescript/bin/tsc --noEmit --strict --noUncheckedIndexedAccess \
		--skipLibCheck --module nodenext --target es2022 \
		--types node --typeRoots $(TOOLS)/pi/node_modules/@types replay/recorder/recorder.ts
	$(NODE) $(TOOLS)/pi/node_modules/typescript/bin/tsc --noEmit --strict --allowJs --checkJs \
		--skipLibCheck --target es2022 --typeRoots none replay/render/viewer/*.js
	$(ISOLATE) $(BIN)/pytest -n 2 --cold --dist loadfile tests/integration

# Needs npm. BENCH takes the flags of `python -m bench --help`.
bench: $(VENV)/.bench $(TOOLS)/pi/.done $(TOOLS)/ccusage/.done
	$(BIN)/python -m bench $(BENCH)

# For this platform and Python version. Install with: pip install --no-index --find-links wheelhouse pi-replay
wheelhouse: $(VENV)/.base
	rm -rf wheelhouse
	$(PIP) wheel --wheel-dir wheelhouse .

clean:
	rm -rf $(VENV) $(TOOLS) .bench wheelhouse

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --editable .
	touch $@

$(VENV)/.dev $(VENV)/.integration $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(PIP) install --editable '.[$*]'
	touch $@

$(TOOLS)/lowest/.done: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed -En 's/^    "([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/pins.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/pins.txt --editable . hypothesis pytest pytest-xdist
	touch $@

$(TOOLS)/pi/.done:
	$(NPM) --prefix $(@D) --ignore-scripts @earendil-works/pi-coding-agent@1.11.0 pi-subagents@0.88.1 \
		typescript@5 @types/node@22 node@22
	npm rebuild --silent --prefix $(@D) node
	touch $@

$(TOOLS)/omp/.done:
	$(NPM) --prefix $(@D) --ignore-scripts @oh-my-pi/pi-coding-agent@18.2.3 bun@1.5.0
	touch $@

$(TOOLS)/ccusage/.done:
	$(NPM) --prefix $(@D) --ignore-scripts ccusage@20.0.24
	touch $@

# Phoenix 20.26 does not import with a newer OpenTelemetry SDK.
$(TOOLS)/phoenix/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet arize-phoenix==20.26.1 opentelemetry-sdk==1.44.0
	touch $@

$(TOOLS)/mlflow/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet mlflow==3.19.0
	touch $@
