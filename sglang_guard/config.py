"""Guard settings: the only reader of flags, variables and YAML."""

from __future__ import annotations

import difflib
import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

MODES = ("enforce", "observe")
CHECKS = ("pool", "admission", "receipt", "skip", "digest")
MAX_FILE_BYTES = 64 * 1024
MAX_FILE_DEPTH = 8

_FLAG = "--guard-"
_VARIABLE = "SGLANG_GUARD_"
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# Kubernetes sets these in every pod of a namespace that has a Service named sglang-guard-anything.
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)$")


class SettingsError(ValueError):
    """A setting cannot be used. The message names it and where it came from."""


def _choice(choices: tuple[str, ...], text: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices, "help": text})


def _switch(default: bool, text: str) -> Any:
    return field(
        default=default, metadata={"value": "[on|off]", "help": f"{text} Default: {'on' if default else 'off'}."}
    )


def _file(text: str) -> Any:
    return field(default="", metadata={"value": "FILE", "help": text})


@dataclass(frozen=True)
class Settings:
    """Every setting. None of them is a secret, so /guard/status shows them all."""

    mode: str = _choice(MODES, "observe counts and logs what enforce would refuse, and refuses nothing.")
    pool: str = _choice(
        ("fail", "clamp", "warn"),
        "When the KV pool is below the context: exit; serve and advertise the real limit; or serve and "
        "advertise the context.",
    )
    receipts: str = _choice(
        ("require", "optional"), "optional lets decode accept hand-offs from a prefill without the guard."
    )
    checks: Mapping[str, str] = field(
        default_factory=dict,
        metadata={"value": "CHECK=MODE,...", "help": f"The mode of single checks. Checks: {', '.join(CHECKS)}."},
    )
    allow_fake_transfer: bool = _switch(False, "For benchmarks only: allow the fake back end, and requests for it.")
    hold_pages: bool = _switch(True, "Keep an ended request's pages out of use while prefill may still write them.")
    held_percent: int = field(
        default=25,
        metadata={
            "value": "N",
            "help": "The share of the pool held for one prefill at which its hand-offs are refused. Default: 25.",
        },
    )
    scrub: bool = _switch(False, "Zero decode's pages before their addresses go to prefill.")
    kv_digest: bool = _switch(False, "Compare a digest of the KV bytes before the first token. Set it on both legs.")
    tenant_source: str = field(
        default="none",
        metadata={
            "value": "{none,authorization,header:NAME}",
            "help": "What names a tenant, for a prefix cache of its own. Default: none.",
        },
    )
    tenant_secret_file: str = _file("The secret from which cache namespaces are derived.")
    tenant_groups_file: str = _file("Groups hashed credentials into tenants.")
    tenant_signing_key_file: str = _file("The key with which the gateway signs the tenant header.")
    tenant_missing: str = _choice(("isolate", "reject"), "A request without a tenant shares with nobody, or gets 400.")
    public_prefix: tuple[str, ...] = field(
        default=(), metadata={"value": "FILE", "help": "A prefix that all tenants may share. Repeatable."}
    )

    def enforces(self, check: str) -> bool:
        return self.checks.get(check, self.mode) == "enforce"


_FIELDS = {setting.name: setting for setting in fields(Settings)}


def load(argv: Sequence[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Return the settings (flags over variables over the file) and the arguments left for SGLang."""
    flags, rest = _from_flags(argv)
    variables = _from_variables(environ)
    path = {**variables, **flags}.get("config")
    layers = [_from_file(path) if path else {}, variables, flags]
    values = {name: value for layer in layers for name, value in layer.items() if name in _FIELDS}
    values["checks"] = {check: mode for layer in layers for check, mode in layer.get("checks", {}).items()}
    return Settings(**values), rest


def plugin_enabled(environ: Mapping[str, str]) -> bool:
    name = f"{_VARIABLE}ENABLE"
    return _boolean(environ.get(name, "").strip() or "0", name)


def help_text() -> str:
    entries = [(f"{_FLAG}config FILE.yaml", "A file of these settings.")]
    for name, setting in _FIELDS.items():
        choices = setting.metadata.get("choices")
        if choices:
            entries.append(
                (
                    f"{_flag(name)} {{{','.join(choices)}}}",
                    f"{setting.metadata['help']} Default: {choices[0]}.",
                )
            )
        else:
            entries.append((f"{_flag(name)} {setting.metadata['value']}", setting.metadata["help"]))
    lines = [f"sglang-guard options (each also as a {_VARIABLE}* variable):"]
    for flag, text in entries:
        lines += [f"  {flag}", textwrap.indent(textwrap.fill(text, 72), " " * 8)]
    return "\n".join(lines)


def _flag(name: str) -> str:
    return _FLAG + name.replace("_", "-")


def _unknown(what: str, given: str, valid: Iterable[str]) -> SettingsError:
    nearest = difflib.get_close_matches(given, list(valid), n=1, cutoff=0)[0]
    return SettingsError(f"{what} {given[:80]!r}; the nearest valid one is {nearest!r}")


def _from_flags(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    names = {_flag(name): name for name in (*_FIELDS, "config")}
    values: dict[str, Any] = {}
    rest: list[str] = []
    pending = list(argv)
    while pending:
        argument = pending.pop(0)
        flag, equals, text = argument.partition("=")
        first_word = re.match(r"--([A-Za-z]+)", flag)
        if not (first_word and difflib.get_close_matches(first_word[1].lower(), ["guard"], cutoff=0.8)):
            rest.append(argument)
            continue
        if flag not in names:
            raise _unknown("unknown flag", flag, names)
        name = names[flag]
        if not equals:
            if pending and not pending[0].startswith("-") and _takes(name, pending[0]):
                text = pending.pop(0)
            elif _is_switch(name):
                text = "true"
            else:
                raise SettingsError(f"{flag} needs a value")
        value = _convert(name, text, flag)
        if name == "checks":
            value = {**values.get(name, {}), **value}
        elif name == "public_prefix":
            value = (*values.get(name, ()), *value)
        values[name] = value
    return values, rest


def _is_switch(name: str) -> bool:
    return name in _FIELDS and isinstance(_FIELDS[name].default, bool)


def _takes(name: str, following: str) -> bool:
    """A switch takes the next word only if that is, or is nearly, on or off."""
    return not _is_switch(name) or bool(difflib.get_close_matches(following.lower(), _BOOLEANS, cutoff=0.75))


def _from_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    names = {_VARIABLE + name.upper(): name for name in (*_FIELDS, "config", "enable")}
    values = {}
    for variable, text in environ.items():
        if not variable.startswith(_VARIABLE) or _SERVICE_LINK.search(variable):
            continue
        if variable not in names:
            raise _unknown("unknown variable", variable, names)
        name = names[variable]
        if text.strip() and name != "enable":
            value = [path for path in text.split(os.pathsep) if path] if name == "public_prefix" else text
            values[name] = _convert(name, value, variable)
    return values


def _from_file(path: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _read_yaml(path).items():
        name = key.strip().lower().replace("-", "_").removeprefix("guard_")
        if name not in _FIELDS:
            raise _unknown(f"{path}: unknown setting", key, _FIELDS)
        if name in values:
            raise SettingsError(f"{path}: {name!r} is set twice")
        values[name] = _convert(name, value, f"{path}: {key}")
    return values


def _read_yaml(path: str) -> dict[str, Any]:
    import yaml

    class Loader(yaml.BaseLoader):
        """Reads every scalar as text, as from a flag, and refuses a repeated key."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep)
            seen = set()
            for key, _ in node.value:
                if key.value in seen:
                    raise SettingsError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is set twice")
                seen.add(key.value)
            return mapping

    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SettingsError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
        depth = 0
        for event in yaml.parse(data, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_FILE_DEPTH:
                raise SettingsError(f"{path}: nested deeper than the limit of {MAX_FILE_DEPTH} levels")
        documents = [document for document in yaml.load_all(data, Loader) if document]
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{path}: not UTF-8 text at byte {error.position}; save it as UTF-8") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"{path}: not valid YAML: {error}") from None
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise SettingsError(f"{path}: expected one list of 'setting: value' lines")
    return documents[0] if documents else {}


def _convert(name: str, value: Any, source: str) -> Any:
    if name == "checks":
        return _checks(value, source)
    if name == "public_prefix":
        return tuple(_convert("config", path, source) for path in (value if isinstance(value, list) else [value]))
    if not isinstance(value, str):
        raise SettingsError(f"{source}: expected a single value")
    if name == "config" or name.endswith("_file"):
        if not value:
            raise SettingsError(f"{source} needs a value")
        return value
    if name == "held_percent":
        if not re.fullmatch(r"(100|[1-9][0-9]?) ?%?", value.strip()):
            raise SettingsError(f"{source}: expected a whole number from 1 to 100, not {value[:80]!r}")
        return int(value.strip(" \t%"))
    if name == "tenant_source":
        return _tenant_source(value, source)
    if _is_switch(name):
        return _boolean(value, source)
    return _one_of(value, _FIELDS[name].metadata["choices"], f"{source}: unknown value")


def _one_of(text: str, choices: Iterable[str], complaint: str) -> str:
    word = text.strip().lower()
    if not word:
        raise SettingsError(f"{complaint} ''; choose one of {', '.join(choices)}")
    if word not in choices:
        raise SettingsError(f"{_unknown(complaint, text, choices)} (of {', '.join(choices)})")
    return word


def _boolean(text: str, source: str) -> bool:
    return _BOOLEANS[_one_of(text, _BOOLEANS, f"{source}: unknown value")]


def _tenant_source(text: str, source: str) -> str:
    kind, colon, header = (part.strip() for part in text.lower().partition(":"))
    if kind != "header":
        return _one_of(text, ("none", "authorization", "header:NAME"), f"{source}: unknown value")
    if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}", header):
        raise SettingsError(f"{source}: expected header:NAME with the name of an HTTP header, not {text[:80]!r}")
    return kind + colon + header


def _checks(value: Any, source: str) -> dict[str, str]:
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.split(",") if pair.strip())
    if not isinstance(value, dict) or not all(isinstance(mode, str) for mode in value.values()):
        raise SettingsError(f"{source}: expected a mode for each check, such as 'receipt: observe'")
    return {
        _one_of(check, CHECKS, f"{source}: unknown check"): _one_of(mode, MODES, f"{source}: unknown mode")
        for check, mode in value.items()
    }
