"""Where settings come from: flags, variables and a YAML file."""

import argparse
import difflib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from sglang_guard import small_files
from sglang_guard.config.settings import ON, ON_OR_OFF, Settings, one_of, unknown

MAX_FILE_BYTES = 64 * 1024
MAX_FILE_DEPTH = 8

_FIELDS = Settings.model_fields
_SWITCHES = {name for name, field in _FIELDS.items() if isinstance(field.default, bool)}
_LISTS = {name for name, field in _FIELDS.items() if isinstance(field.default, tuple)}
_FLAGS = {f"--guard-{name.replace('_', '-')}": name for name in ("config", *_FIELDS)}
_VARIABLES = {f"SGLANG_GUARD_{name.upper()}": name for name in ("config", "enable", *_FIELDS)}
# Kubernetes sets these in every pod of a namespace that has a Service named sglang-guard-anything.
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)$")
# Text pasted from a page has no-break spaces, which YAML reads as letters. Those inside a value are left alone.
_SPACE = r"[ \xa0\u2000-\u200a\u202f\u3000]"
_LAYOUT = re.compile(rf"^(?:{_SPACE}|-(?={_SPACE}))*(?:[\w-]+{_SPACE}*:{_SPACE}*)?|(?<!{_SPACE}){_SPACE}+(?=#|$)", re.M)

_Given = tuple[str, str, Any]  # where the user set it, the setting's name, and the value as typed


class SettingsError(ValueError):
    """A setting cannot be used. The message names it and where it came from."""


def load(argv: Sequence[str], environ: Mapping[str, str], again: bool = False) -> tuple[Settings, list[str]]:
    """Return the settings (flags over variables over the file) and the arguments left for SGLang."""
    flags, rest = _from_flags(argv)
    given = [*_from_variables(environ), *flags]
    path = {name: value for _, name, value in given}.get("config")
    if path and again:
        _refuse_pipe(path)
    values: dict[str, Any] = {}
    for source, name, typed in [*(_from_file(path) if path else ()), *given]:
        if typed == "" and name != "checks":
            raise SettingsError(f"{source} needs a value")
        if name in _FIELDS:
            try:
                value = getattr(Settings.model_validate({name: typed}), name)
            except ValidationError as error:
                raise SettingsError(f"{source}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
            values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    if path and values.get("watch"):
        _refuse_pipe(path)
    return Settings(**values), rest


def _refuse_pipe(path: str) -> None:
    if small_files.is_pipe(path):
        raise SettingsError(f"{path}: it is a pipe, which --guard-watch cannot read again. Use a file.")


def plugin_enabled(environ: Mapping[str, str]) -> bool:
    try:
        return one_of("value", environ.get("SGLANG_GUARD_ENABLE", "").strip() or "off", ON_OR_OFF) in ON
    except ValueError as error:
        raise SettingsError(f"SGLANG_GUARD_ENABLE: {error}") from None


def help_text() -> str:
    return _parser().format_help()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False, exit_on_error=False)
    add = parser.add_argument_group("sglang-guard options (each also as a SGLANG_GUARD_* variable)").add_argument
    for flag, name in _FLAGS.items():
        value, text = "FILE.yaml", "A file of these settings."
        if field := _FIELDS.get(name):
            if name in _SWITCHES:
                value, default = "{on,off}", "on" if field.default else "off"
            else:
                value, default = field.title or f"{{{','.join(get_args(field.annotation))}}}", field.default
            text = f"{field.description} Default: {default}." if default else str(field.description)
        add(flag, dest=name, action="append", metavar=value, help=text)
    return parser


def _from_flags(argv: Sequence[str]) -> tuple[list[_Given], list[str]]:
    # A switch takes the next word only if that is, or is nearly, on or off. Any other word is SGLang's.
    words = [
        f"{word}=on" if _FLAGS.get(word) in _SWITCHES and not _resembles(following, ON_OR_OFF, 0.75) else word
        for word, following in itertools.pairwise([*argv, ""])
    ]
    try:
        parsed, rest = _parser().parse_known_args(words)
    except argparse.ArgumentError as error:
        raise SettingsError(f"{error.argument_name} needs a value") from None
    for word in rest:
        if (start := re.match(r"--([A-Za-z]+)", word)) and _resembles(start[1], ["guard"], 0.8):
            raise SettingsError(unknown("flag", word.partition("=")[0], _FLAGS))
    found = [(flag, name, values) for flag, name in _FLAGS.items() if (values := getattr(parsed, name))]
    return [(flag, name, one) for flag, name, values in found for one in ([values] if name in _LISTS else values)], rest


def _resembles(word: str, others: Sequence[str], cutoff: float) -> bool:
    return bool(difflib.get_close_matches(word.lower(), others, cutoff=cutoff))


def _from_variables(environ: Mapping[str, str]) -> Iterator[_Given]:
    for variable, text in environ.items():
        if name := _VARIABLES.get(variable):
            if text.strip():
                yield variable, name, [part for part in text.split(os.pathsep) if part] if name in _LISTS else text
        elif variable.startswith("SGLANG_GUARD_") and not _SERVICE_LINK.search(variable):
            raise SettingsError(unknown("variable", variable, _VARIABLES))


def _from_file(path: str) -> list[_Given]:
    try:
        document = _parse_yaml(small_files.to_text(small_files.read_bytes(path, MAX_FILE_BYTES)))
    except yaml.YAMLError as error:
        raise SettingsError(f"{path}: not valid YAML: {error}") from None
    except ValueError as error:
        if isinstance(error.__cause__, OSError):
            raise SettingsError(f"cannot read {path}: {error.__cause__.strerror}") from None
        raise SettingsError(f"{path}: {error}") from None
    for name in sorted(document.keys() - _FIELDS.keys()):
        raise SettingsError(f"{path}: {unknown('setting', name, _FIELDS)}")
    return [(f"{path}: {name}", name, value) for name, value in document.items()]


class _TextLoader(yaml.BaseLoader):
    """Reads every scalar as text, as from a flag. Keys are spelled as the fields are, and may not repeat."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = self.construct_scalar(key).strip().lower().replace("-", "_").removeprefix("guard_")
            if name in mapping:
                raise ValueError(f"line {key.start_mark.line + 1}: {name!r} is set twice")
            mapping[name] = self.construct_object(value, deep)
        return mapping


def _parse_yaml(text: str) -> dict[str, Any]:
    text = _LAYOUT.sub(lambda layout: re.sub(_SPACE, " ", layout[0]), text)
    depth = 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_FILE_DEPTH:
            raise ValueError(f"nested deeper than the limit of {MAX_FILE_DEPTH} levels")
    document, *more = [document for document in yaml.load_all(text, _TextLoader) if document] or [{}]
    if more or not isinstance(document, dict):
        raise ValueError("expected one list of 'setting: value' lines")
    return document
