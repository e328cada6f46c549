GUARD_LAB ?= $(HOME)/.cache/sglang-guard
export GUARD_LAB
unexport PYTHONDONTWRITEBYTECODE
BIN := $(GUARD_LAB)/base/bin

.PHONY: check test lab tools lint demo full matrix soak bench tenant-bench probe-trials hooks

test: lint tools
	$(BIN)/python -m pytest -m "not full" $(ARGS)

check: lint
	$(BIN)/python -m pytest -m "not full" tests/unit $(ARGS)

lab:
	@python3 -m tests.lab.install.releases

tools:
	@python3 -m tests.lab.install.deploy_tools

lint: lab
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo:
	@python3 -m tests.lab.install.releases 0.5.19
	@$(BIN)/python -m tests.lab.install.smollm
	@exec $(BIN)/python -m tests.lab.measure.demo

full: lab tools
	$(BIN)/python -m pytest -m full $(ARGS)

matrix soak bench tenant-bench probe-trials hooks: lab
	$(BIN)/python -m tests.lab.measure.$(subst -,_,$@) $(ARGS)
