GUARD_LAB ?= $(HOME)/.cache/sglang-guard
export GUARD_LAB
unexport PYTHONDONTWRITEBYTECODE
BIN := $(GUARD_LAB)/base/bin

.PHONY: test lab lint demo full matrix soak bench hooks

test: lint
	$(BIN)/python -m pytest -m "not full" $(ARGS)

lab:
	@python3 -m sglang_guard.lab.install

lint: lab
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo:
	@python3 -m sglang_guard.lab.install 0.5.19
	@exec $(BIN)/python -m sglang_guard.lab.demo

full: lab
	$(BIN)/python -m pytest -m full $(ARGS)

matrix soak bench hooks: lab
	$(BIN)/python -m sglang_guard.lab.$@ $(ARGS)
