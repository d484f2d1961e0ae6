# Every target does its own set-up. ARGS goes to pytest, or to the benchmark.
#
# Users are not root, so root's make runs things as the user chimera-test. That user may be unable
# to read the checkout or root's Python, and so gets a read-only copy and the system's Python.

ifeq ($(shell id -u),0)
TEST_USER := chimera-test
PYTHON ?= /usr/bin/python3
BUILD := /var/cache/chimera-test/$(firstword $(shell pwd -P | cksum))
TREE := $(BUILD)/checkout
AS_USER := runuser -u $(TEST_USER) -- env -u SUDO_UID -u TMPDIR \
	$(addprefix -u XDG_,CACHE_HOME CONFIG_HOME DATA_HOME STATE_HOME RUNTIME_DIR) -u CHIMERA_HOME
BIN_PATH := /usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin
else
PYTHON ?= python3
BUILD := $(CURDIR)/build
TREE := $(CURDIR)
AS_USER := env
BIN_PATH := $(PATH)
endif

VENV := $(BUILD)/venv
PIP := umask 022 && "$(VENV)/bin/python" -m pip install --quiet --disable-pip-version-check
IN_VENV := PATH="$(VENV)/bin:$(BIN_PATH)" PYTHONDONTWRITEBYTECODE=1
RUN := cd "$(TREE)" && $(AS_USER) $(IN_VENV)
# Many tests wait for a process, so two more workers than processors keep those busy.
PYTEST := python -m pytest -q --dist loadgroup -n $(shell echo $$(($$(nproc) + 2)))
SOURCES := pyproject.toml CMakeLists.txt src native

# $(call when-changed,STAMP,PATHS,COMMAND) goes by names and content, so it sees deletions too.
when-changed = sum=$$(find $(2) -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum); \
	[ "$$sum" = "$$(cat "$(VENV)/$(1).stamp" 2>/dev/null)" ] || \
	{ echo "installing $(1)" && $(3) && echo "$$sum" > "$(VENV)/$(1).stamp"; }

.PHONY: test test-root test-long test-all test-quick test-vm test-power test-arm test-judge
.PHONY: fuzz soak lint demo bench clean venv libraries programs package tree vm-kernel
.NOTPARALLEL:

# ARGS may select no test of one pass, for which pytest's status is 5.
SOME := $(if $(ARGS),|| [ $$? = 5 ])

# Which tests of its passes `make test` runs.
WHICH := not long

test: package tree group-test programs
	$(RUN) $(PYTEST) -m '$(WHICH)' $(ARGS) $(SOME)
	$(RUN) $(PYTEST) -m 'isolated and ($(WHICH))' $(ARGS) $(SOME)
ifdef TEST_USER
	$(MAKE) --no-print-directory test-root
endif

# The last pass of root's `make test`. It installs nothing, so BUILD and TREE may be a user's.
test-root:
	cd "$(TREE)" && $(IN_VENV) $(PYTEST) -m root $(ARGS) $(SOME)

test-long: package tree group-test programs
	$(RUN) $(PYTEST) -m long $(ARGS) $(SOME)
	$(RUN) $(PYTEST) -m 'isolated and long' $(ARGS) $(SOME)

test-all:
	CHIMERA_TEST_ALL=1 $(MAKE) test WHICH='long or not long'

test-quick: package tree group-test
	$(RUN) $(PYTEST) -p support.quick -m 'not slow and not long' $(ARGS) $(SOME)
	$(RUN) $(PYTEST) -p support.quick -m 'isolated and not slow and not long' $(ARGS) $(SOME)

# Seconds for each parser, and for each engine.
FUZZ_SECONDS ?= 60
SOAK_SECONDS ?= 600

fuzz: package tree group-test
	$(RUN) CHIMERA_FUZZ_SECONDS=$(FUZZ_SECONDS) $(PYTEST) --timeout=0 tests/fuzz $(ARGS)

soak: package tree group-test
	$(RUN) CHIMERA_SOAK_SECONDS=$(SOAK_SECONDS) python -m pytest -q -n 3 tests/stress/test_soak.py $(ARGS)

# It needs llama.cpp's llama-server on the PATH.
test-judge: package tree group-test group-judge
	umask 022 && "$(VENV)/bin/python" tools/judge_server.py "$(BUILD)/judge"
	$(RUN) CHIMERA_TESTS_MODEL="$(BUILD)/judge" python -m pytest -qs tests/integration/http/real_judge.py

vm-kernel: venv
	umask 022 && "$(VENV)/bin/python" -B tools/vm/kernel.py "$(BUILD)/vm"

test-power: package tree group-test vm-kernel
	$(RUN) python tools/vm/power.py "$(BUILD)/vm" $(ARGS)

test-vm: package tree group-test vm-kernel
	"$(VENV)/bin/python" -c 'from chimera.guard import build; build.compiled("$(VENV)/guard")'
	$(RUN) python tools/vm/boot.py "$(BUILD)/vm" $(ARGS)

test-arm: group-test
	"$(VENV)/bin/python" -B tools/vm/arm.py "$(BUILD)/arm" $(ARGS)

lint: libraries group-lint
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/mypy"
	find native -name '*.[ch]' -exec "$(VENV)/bin/clang-format" --dry-run --Werror {} +
	PYTHONPATH=src "$(VENV)/bin/lint-imports" --no-cache
	PYTHONPATH=src "$(VENV)/bin/python" -B tools/import_circles.py

demo: package tree
	$(RUN) python tools/demo.py

bench: package tree group-bench
	umask 022 && "$(VENV)/bin/python" tools/seaweedfs.py >/dev/null
	umask 022 && "$(VENV)/bin/python" -B -m bench.packages
	$(RUN) python -m bench $(ARGS)

clean:
	rm -rf "$(BUILD)"

# pip has had --group since 25.1.
venv:
	@[ -e "$(VENV)/pip.stamp" ] || { umask 022 && $(PYTHON) -m venv --clear "$(VENV)" && \
		$(PIP) 'pip>=25.1' && touch "$(VENV)/pip.stamp"; }

group-%: venv
	@$(call when-changed,$*,pyproject.toml,$(PIP) --group $*)

libraries: venv
	@"$(VENV)/bin/python" tools/requirements.py > "$(VENV)/libraries.txt"
	@$(call when-changed,libraries,pyproject.toml,$(PIP) -r "$(VENV)/libraries.txt")

# Outside CI, the tests of a program that cannot be had are skipped, and say so.
programs: venv
	umask 022 && "$(VENV)/bin/python" tools/agents.py || [ -z "$$CI" ]
	umask 022 && "$(VENV)/bin/python" tools/seaweedfs.py >/dev/null || [ -z "$$CI" ]

package: libraries
	@$(call when-changed,chimera,$(SOURCES),$(PIP) --force-reinstall --no-deps .)

tree:
ifdef TEST_USER
	@id $(TEST_USER) >/dev/null 2>&1 || useradd --create-home --shell /bin/bash $(TEST_USER)
	@rm -rf "$(TREE)" && umask 022 && mkdir -p "$(TREE)"
	@tar -c --mode=a+rX,go-w --exclude=./.git --exclude='./.venv*' --exclude=./build \
		--exclude=__pycache__ --exclude='.*_cache' . | tar -xp --no-same-owner -C "$(TREE)"
endif
