"""Seeded requests that vary a few fields of SGLang's own request schemas, mostly to values at or past their limits.

No request names a host, a port or a socket. A media field holds its data inline, and a path lies in a given folder.
"""

from __future__ import annotations

import ast
import copy
import json
import random
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import requests

from tests.lab import home
from tests.lab.cluster.client import Body

Schema = dict[str, Any]
VOCABULARY = 49152
_CHAT = {"model": "lab", "messages": [{"role": "user", "content": "rain"}], "max_tokens": 3}
SESSION = "rain"  # the ordinary server has opened it
# A plain request for each route. A model that generates text refuses the last three.
PLAIN: dict[str, Body] = {
    "/generate": {"text": "rain on", "sampling_params": {"max_new_tokens": 3}},
    "/v1/completions": {"model": "lab", "prompt": "rain on", "max_tokens": 3},
    "/v1/chat/completions": _CHAT,
    "/v1/responses": {"model": "lab", "input": "rain", "max_output_tokens": 3},
    "/v1/messages": _CHAT,
    "/v1/score": {"model": "lab", "query": "rain", "items": [" on"], "label_token_ids": [5, 6]},
    "/v1/rerank": {"model": "lab", "query": "rain", "documents": ["on"]},
    "/v1/embeddings": {"model": "lab", "input": "rain on"},
    "/encode": {"text": "rain on"},
}
_SHARES = (40, 16, 24, 4, 4, 4, 1, 1, 1)

# Words of a field's name that decide what it may hold, at any depth.
_ADDRESS = {"host", "port", "room", "ipc", "server", "endpoint", "address", "addr", "encoder", "connector", "hints"}
_MEDIA = {"url", "urls", "uri", "image", "images", "video", "audio", "data", "source", "file", "files"}
_PATH = {"path", "paths", "dir", "filename"}
_INLINE = ["data:image/png;base64,", "data:image/png;base64,cmFpbg=="]

_INTEGERS = [0, 0, 1, 1, 2, 2, 3, 5, -1, -1, -2, 20, 129, VOCABULARY - 1, VOCABULARY, 60000, 10**6, 2**31, 2**63, 2**64]
_FLOATS = [0.0, 0.5, 0.5, 1.0, 1.5, 2.0, -1.0, 1e-5, 1e-40, 1e38, 1e300, -1e300, float("inf"), float("nan")]
_WORDS = ["", "", " ", "rain", "rain", "lab", "0", "7", "true", "世界", "\0", "\ud800", "(", "{}", "{{", "<|im_end|>"]
_KEYS = ["0", "7", "60000", "-1", "rain", "", "type", "id", "tokenize", "messages", "chat_template", "thinking_budget"]
_JSON_SCHEMAS = [
    *({}, {"type": "object"}, {"type": "boolean"}, {"const": 1}, {"enum": []}, {"$ref": "#/nope"}, {"$ref": "#"}),
    *({"type": "rain"}, {"type": "string", "pattern": "("}, {"type": "integer", "minimum": 2, "maximum": 1}),
]
_REGEXES = ["a", "(yes|no)", "[a-z]+", "", "(", "a{2,1}", r"[^\s\S]", r"a[^\s\S]", "a\x04", "a\0", "(?=a)"]
# Values that mean something to a field, which its type alone would seldom give.
_MEANINGFUL: dict[str, list[Any]] = {
    "regex": _REGEXES,
    "stop_regex": _REGEXES,
    "ebnf": ['root ::= "a"', 'root ::= ""', "root ::= root", 'root ::= "a" root', "root ::= nope"],
    "json_schema": [json.dumps(schema) for schema in _JSON_SCHEMAS],
    "structural_tag": ["{}", "[]", '{"structures": [], "triggers": []}', '{"format": {"type": "any_text"}}'],
    "schema": _JSON_SCHEMAS,
    "parameters": _JSON_SCHEMAS,
    "rid": ["HEALTH_CHECK_rain"],
    "id": [SESSION],
}
# A router, and a stock worker, allocate memory for each sample before any check.
_SAMPLE_COUNTS = [-1, 0, 1, 2, 2, 3, 100_000, 1.5, "2", None]
# Fields that take effect only together.
_THEMES = ("logprob", "token|regex|ebnf|schema|temperature|bias|eos", "stream|echo|stop", "tool|format", "session")
_SEEDS_NEED_A_KERNEL = ("1.0.1",)  # one that the lab does not have for a CPU


def schemas(url: str, release: str) -> Schema:
    """The worker's OpenAPI document, with the two structures that it leaves as plain objects filled in."""
    document: Schema = requests.get(f"{url}/openapi.json", timeout=120).json()
    source = home.release_folder(release) / "sglang/srt"
    generate = document["components"]["schemas"]["GenerateReqInput"]["properties"]
    generate["sampling_params"] = _struct(source / "sampling/sampling_params.py", "SamplingParams")
    generate["session_params"] = _struct(source / "managers/io_struct.py", "SessionParams")
    if release in _SEEDS_NEED_A_KERNEL:
        for schema in (generate["sampling_params"], *document["components"]["schemas"].values()):
            for name in ("seed", "sampling_seed"):
                schema.get("properties", {}).pop(name, None)
    return document


def _struct(file: Path, name: str) -> Schema:
    (found,) = (node for node in ast.parse(file.read_text()).body if getattr(node, "name", "") == name)
    properties = {}
    for field in (node for node in ast.iter_child_nodes(found) if isinstance(node, ast.AnnAssign)):
        unknown = {node.id: Any for node in ast.walk(field.annotation) if isinstance(node, ast.Name)}
        names = {**unknown, **vars(typing), **{kind.__name__: kind for kind in (bool, int, float, str, list, dict)}}
        kind = eval(ast.unparse(field.annotation), names)
        properties[ast.unparse(field.target)] = pydantic.TypeAdapter(kind).json_schema()
    return {"type": "object", "properties": properties}


class Generator:
    def __init__(self, document: Schema, folder: Path, seed: object) -> None:
        self._document, self._folder, self._random = document, folder, random.Random(str(seed))

    def __iter__(self) -> Iterator[tuple[str, Body]]:
        while True:
            (route,) = self._random.choices(list(PLAIN), _SHARES)
            yield route, self._request(route)

    def fields(self, route: str) -> dict[tuple[str, ...], Schema]:
        """The fields that are varied, by their place in the body."""
        content = self._document["paths"][route]["post"]["requestBody"]["content"]
        properties = self._properties(content["application/json"]["schema"])
        fields: dict[tuple[str, ...], Schema] = {(name,): schema for name, schema in properties.items()}
        sampling = self._properties(properties.get("sampling_params", {}))
        return fields | {("sampling_params", name): schema for name, schema in sampling.items()}

    def _request(self, route: str) -> Body:
        body, fields, chance = copy.deepcopy(PLAIN[route]), self.fields(route), self._random.random
        if route == "/generate" and chance() < 0.4:
            del body["text"]
            body["input_ids"] = [[5, 6], [7]] if chance() < 0.3 else [5, 6, 7]
        if route == "/generate" and chance() < 0.05:
            body["session_params"] = {"id": SESSION}
        if chance() < 0.25:
            body["stream"] = True
        if chance() < 0.25:
            body |= {name: on for name, on in (("return_logprob", True), ("logprobs", 1)) if (name,) in fields}
            body |= {"logprobs": True} if "logprobs" in body and "messages" in body else {}
        theme = self._random.choice(_THEMES).split("|") if chance() < 0.4 else [""]
        places = [place for place in fields if any(word in place[-1] for word in theme)] or list(fields)
        for place in self._random.sample(places, min(len(places), self._random.choice((1, 1, 2, 2, 3)))):
            owner = body[place[0]] if len(place) > 1 else body
            if isinstance(owner, dict):
                owner[place[-1]] = self._field(place[-1], fields[place], _WORDS, 0)
        return body

    def _properties(self, schema: Schema) -> dict[str, Schema]:
        properties = self._resolve(schema).get("properties", {})
        return {name: value for name, value in properties.items() if not _ADDRESS & set(name.lower().split("_"))}

    def _resolve(self, schema: Schema) -> Schema:
        name = schema.get("$ref", "").rpartition("/")[2]
        return self._document["components"]["schemas"][name] if name else schema

    def _field(self, name: str, schema: Schema, strings: list[str], depth: int) -> Any:
        words = set(name.lower().split("_"))
        if words & _MEDIA:
            strings = _INLINE
        elif words & _PATH:
            strings = [str(self._folder / "missing")]
        if name in ("n", "best_of", "beam_width"):
            return self._random.choice(_SAMPLE_COUNTS)
        if name in _MEANINGFUL and strings is _WORDS and self._random.random() < 0.7:
            return copy.deepcopy(self._random.choice(_MEANINGFUL[name]))
        return self._value(schema, strings, depth)

    def _value(self, schema: Schema, strings: list[str], depth: int) -> Any:
        pick = self._random.choice
        schema = {} if self._random.random() < 0.08 or not isinstance(schema, dict) else self._resolve(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            values = [option for option in options if option.get("type") != "null"]
            return self._value(pick(values or options), strings, depth)
        if "const" in schema or "enum" in schema:
            return pick(schema.get("enum") or [schema["const"]])
        kind = schema.get("type") or pick(["integer", "number", "string", "boolean", "null", "array", "object"])
        size = pick((0, 1, 1, 2)) if depth < 5 else 0
        if kind == "array":
            return [self._value(schema.get("items", {}), strings, depth + 1) for _ in range(size)]
        if kind == "object" and "properties" in schema:
            properties, required = self._properties(schema), schema.get("required", ())
            names = [name for name in properties if name in required or self._random.random() < 2 / len(properties)]
            return {name: self._field(name, properties[name], strings, depth + 1) for name in names if depth < 7}
        if kind == "object":
            values = schema.get("additionalProperties", {})
            return {pick(_KEYS): self._value(values, strings, depth + 1) for _ in range(size)}
        scalars: dict[str, list[Any]] = {"integer": _INTEGERS, "number": _FLOATS, "string": strings}
        return pick({**scalars, "boolean": [True, True, False]}.get(kind, [None]))
