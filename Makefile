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
# Many tests wait for a process, so one more worker than processors keeps those busy.
PYTEST := python -m pytest -q -n $(shell echo $$(($$(nproc) + 1)))
SOURCES := pyproject.toml CMakeLists.txt src native

# $(call when-changed,STAMP,PATHS,COMMAND) goes by names and content, so it sees deletions too.
when-changed = sum=$$(find $(2) -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum); \
	[ "$$sum" = "$$(cat "$(VENV)/$(1).stamp" 2>/dev/null)" ] || \
	{ echo "installing $(1)" && $(3) && echo "$$sum" > "$(VENV)/$(1).stamp"; }

.PHONY: test test-quick test-vm lint demo bench clean venv package tree
.NOTPARALLEL:

test: package tree group-test
	$(RUN) $(PYTEST) $(ARGS)
ifdef TEST_USER
	cd "$(TREE)" && $(IN_VENV) $(PYTEST) -m root $(ARGS) $(if $(ARGS),|| [ $$? = 5 ])
endif

test-quick: package tree group-test
	$(RUN) $(PYTEST) -m 'not slow' $(ARGS)

test-vm: package tree group-test
	umask 022 && "$(VENV)/bin/python" tools/vm/kernel.py "$(BUILD)/vm"
	$(RUN) python tools/vm/boot.py "$(BUILD)/vm" $(ARGS)

lint: group-lint
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/mypy"
	find native -name '*.[ch]' -exec "$(VENV)/bin/clang-format" --dry-run --Werror {} +
	PYTHONPATH=src "$(VENV)/bin/lint-imports" --no-cache

demo: package tree
	$(RUN) python tools/demo.py

bench: package tree group-bench
	$(RUN) python -m bench $(ARGS)

clean:
	rm -rf "$(BUILD)"

# pip has had --group since 25.1.
venv:
	@[ -e "$(VENV)/pip.stamp" ] || { umask 022 && $(PYTHON) -m venv --clear "$(VENV)" && \
		$(PIP) 'pip>=25.1' && touch "$(VENV)/pip.stamp"; }

group-%: venv
	@$(call when-changed,$*,pyproject.toml,$(PIP) --group $*)

package: venv
	@$(call when-changed,chimera,$(SOURCES),$(PIP) --force-reinstall --no-deps .)

tree:
ifdef TEST_USER
	@id $(TEST_USER) >/dev/null 2>&1 || useradd --create-home --shell /bin/bash $(TEST_USER)
	@rm -rf "$(TREE)" && umask 022 && mkdir -p "$(TREE)"
	@tar -c --mode=a+rX,go-w --exclude=./.git --exclude='./.venv*' --exclude=./build \
		--exclude=__pycache__ --exclude='.*_cache' . | tar -xp --no-same-owner -C "$(TREE)"
endif
