import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard import config
from sglang_guard.config import Settings, SettingsError, load
from tests.lab.home import CHECKOUT

CLEAN = "pool: clamp\nreceipts: optional\nchecks:\n  receipt: observe\nallow-fake-transfer: true\n"
MEANT = Settings(pool="clamp", receipts="optional", checks={"receipt": "observe"}, allow_fake_transfer=True)


@pytest.fixture
def from_file(tmp_path):
    def read(content, *flags, **variables):
        path = tmp_path / "guard.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(["--guard-config", str(path), *flags], variables)[0]

    return read


def test_nothing_is_required_and_everything_enforces():
    settings, rest = load([], {})
    assert (settings.pool, settings.receipts, settings.allow_fake_transfer, rest) == (
        "fail",
        "require",
        False,
        [],
    )
    assert all(settings.enforces(check) for check in config.CHECKS)


def test_flags_beat_variables_beat_the_file(from_file):
    settings = from_file(
        "pool: warn\nreceipts: require\nmode: observe\nchecks: {pool: enforce, skip: observe}",
        "--guard-pool=clamp",
        "--guard-checks",
        "skip=enforce",
        SGLANG_GUARD_POOL="fail",
        SGLANG_GUARD_RECEIPTS="optional",
    )
    assert (settings.pool, settings.receipts, settings.mode) == ("clamp", "optional", "observe")
    assert [check for check in config.CHECKS if settings.enforces(check)] == ["pool", "skip"]


def test_a_variable_can_name_the_file(tmp_path):
    (tmp_path / "g.yaml").write_text(CLEAN)
    assert load([], {"SGLANG_GUARD_CONFIG": str(tmp_path / "g.yaml")})[0] == MEANT


@given(st.lists(st.sampled_from(["--config", "a.yaml", "--grpc-mode", "--gpu-id-step=2", "-h", "", "guard", "-1"])))
def test_sglangs_arguments_pass_through_in_order(arguments):
    half = len(arguments) // 2
    settings, rest = load([*arguments[:half], "--guard-pool", "warn", *arguments[half:]], {})
    assert (settings.pool, rest) == ("warn", arguments)


@pytest.mark.parametrize(
    ("arguments", "value", "rest"),
    [
        ([], True, []),
        (["false"], False, []),
        (["my-model"], True, ["my-model"]),
        (["--tp", "2"], True, ["--tp", "2"]),
    ],
)
def test_a_switch_takes_only_a_boolean(arguments, value, rest):
    assert load(["--guard-allow-fake-transfer", *arguments], {}) == (
        Settings(allow_fake_transfer=value),
        rest,
    )


@pytest.mark.parametrize(
    ("argv", "environ", "message"),
    [
        (["--guard-pol", "clamp"], {}, r"'--guard-pol'; the nearest valid one is '--guard-pool'"),
        (["--gaurd-pool=clamp"], {}, r"'--gaurd-pool'; the nearest valid one is '--guard-pool'"),
        (["--guard_mode", "observe"], {}, r"'--guard_mode'; the nearest valid one is '--guard-mode'"),
        (
            ["--guard-pool", "clam"],
            {},
            r"--guard-pool: unknown value 'clam'; the nearest valid one is 'clamp'",
        ),
        (["--guard-pool", "--port", "1"], {}, r"--guard-pool needs a value"),
        (["--guard-config="], {}, r"--guard-config needs a value"),
        (["--guard-checks", "reciept=observe"], {}, r"'reciept'; the nearest valid one is 'receipt'"),
        (["--guard-checks", "receipt"], {}, r"unknown mode ''"),
        (["--guard-config", "/no/such.yaml"], {}, r"cannot read /no/such.yaml: No such file"),
        (
            [],
            {"SGLANG_GUARD_RECIEPTS": "x"},
            r"'SGLANG_GUARD_RECIEPTS'; the nearest .* 'SGLANG_GUARD_RECEIPTS'",
        ),
        (["--guard-mode", "enforce"], {"SGLANG_GUARD_MODE": "obsrve"}, r"SGLANG_GUARD_MODE: .* is 'observe'"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_word(argv, environ, message):
    with pytest.raises(SettingsError, match=message):
        load(argv, environ)


def test_kubernetes_service_links_and_empty_variables_are_not_mistakes():
    names = ["SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "DECODE_PORT_8000_TCP_ADDR", "ROUTER_SERVICE_PORT"]
    environ = {f"SGLANG_GUARD_{name}": "x" for name in names} | {
        "SGLANG_GUARD_POOL": "",
        "SGLANG_GUARD_ENABLE": "1",
    }
    assert load([], environ)[0] == Settings()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        f"# réglages\n---\n{CLEAN}\n---\n",
        CLEAN.replace("allow-fake-transfer: true", "guard_allow_fake_transfer: 'yes'"),
        CLEAN.replace("\n  receipt: observe", " receipt=observe"),
    ],
)
def test_files_as_people_save_them(from_file, content):
    assert from_file(content) == MEANT


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000"])
def test_no_break_spaces_are_spaces_except_inside_a_value(from_file, space):
    assert from_file(CLEAN.replace(" ", space, 1)) == from_file(CLEAN.replace(" ", space)) == MEANT
    pasted = "public-prefix: # ours\n  - my file \n".replace(" ", space)
    assert from_file(pasted).public_prefix == (f"my{space}file",)


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "checks:\n"])
def test_an_empty_file_means_the_defaults(from_file, content):
    assert from_file(content) == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("pol: clamp", "unknown setting 'pol'; the nearest valid one is 'pool'"),
        ("pool: clamp\npool: warn", "line 2: 'pool' is set twice"),
        ("pool: clamp\nPool: warn", "'pool' is set twice"),
        ("pool: [clamp]", "expected a single value"),
        ("checks: [pool]", "expected a mode for each check"),
        ("- pool", "expected one list"),
        ("pool: clamp\n---\nmode: observe", "expected one list"),
        ("checks:\n\tpool: observe", "not valid YAML"),
        (b"pool: \xff\x00", "not UTF-8"),
        ("a: " + "[" * 5000, "nested deeper than the limit of 8"),
        ("#" * 70000, "larger than the limit of 64 KiB"),
        ("checks:\n  skip: observe\n  Skip: enforce", "line 3: 'skip' is set twice"),
        ("[pool]: clamp", "not valid YAML"),
        ("public-prefix: ['']", "public_prefix: .* at least 1 character"),
    ],
    ids=range(14),
)
def test_a_bad_file_gets_its_cause(from_file, content, message):
    with pytest.raises(SettingsError, match=message):
        from_file(content)


@given(st.text("pol:mdechks -[]{},&*!|>?#'\"\n", max_size=40))
def test_any_file_gives_settings_or_a_settings_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(text)
    try:
        result = load(["--guard-config", str(path)], {})[0]
    except SettingsError as error:
        result = str(error)
    assert isinstance(result, Settings) or str(path) in result


def test_the_plugin_switch():
    assert [config.plugin_enabled({"SGLANG_GUARD_ENABLE": value}) for value in ("", "0", "1", "True")] == [
        0,
        0,
        1,
        1,
    ]
    with pytest.raises(SettingsError, match="SGLANG_GUARD_ENABLE"):
        config.plugin_enabled({"SGLANG_GUARD_ENABLE": "ture"})


def test_the_protections_of_the_bytes_take_on_and_off(from_file):
    assert (Settings().hold_pages, Settings().scrub, Settings().kv_digest) == (True, False, False)
    meant = Settings(hold_pages=False, held_percent=40, scrub=True, kv_digest=True)
    flags = ["--guard-hold-pages", "off", "--guard-held-percent", "40", "--guard-scrub", "on", "--guard-kv-digest"]
    assert load(flags, {}) == (meant, [])
    assert from_file("hold-pages: off\nheld-percent: 40%\nscrub: on\nkv-digest: On\n") == meant


def test_public_prefixes_add_up_within_a_layer_and_replace_lower_ones(from_file):
    assert from_file("public-prefix: a.txt").public_prefix == ("a.txt",)
    assert from_file("public-prefix: [a, b]").public_prefix == ("a", "b")
    assert from_file("public-prefix: [a]", SGLANG_GUARD_PUBLIC_PREFIX="b:c").public_prefix == ("b", "c")
    flags = ["--guard-public-prefix", "d", "--guard-public-prefix=e"]
    assert from_file("public-prefix: [a]", *flags).public_prefix == ("d", "e")


def test_a_tenant_header_is_read_in_any_case():
    assert load(["--guard-tenant-source", "Header: X-Request-ID-T"], {})[0].tenant_source == "header:x-request-id-t"


@pytest.mark.parametrize(
    ("flag", "value", "complaint"),
    [
        ("held-percent", "0", "from 1 to 100"),
        ("held-percent", "0.25", "from 1 to 100"),
        ("held-percent", "101", "from 1 to 100"),
        ("tenant-source", "authorisation", "'authorization'"),
        ("tenant-source", "header", "header:NAME"),
        ("tenant-source", "header:two words", "header:NAME"),
        ("tenant-secret-file", "", "needs a value"),
        ("scrub", "onn", "'on'"),
        ("hold-pages", "of", "'off'"),
    ],
)
def test_a_bad_value_is_named(flag, value, complaint):
    with pytest.raises(SettingsError, match=f"--guard-{flag}.*{complaint}"):
        load([f"--guard-{flag}", value], {})


def test_an_unknown_check_is_an_error():
    with pytest.raises(ValueError, match="unknown check 'reciept'"):
        Settings().enforces("reciept")


@pytest.mark.parametrize("settings", [Settings(), MEANT, Settings(public_prefix=("a", "b"), held_percent=100)])
def test_settings_survive_json(settings):
    assert Settings.model_validate(json.loads(json.dumps(settings.model_dump(mode="json")))) == settings


def test_every_check_is_in_the_help_and_the_manual():
    manual = (CHECKOUT / "docs/settings.md").read_text()
    assert [check for check in config.CHECKS if f"`{check}`" not in manual or check not in config.help_text()] == []


def test_a_pipe_may_hold_the_settings_unless_they_are_watched():
    def from_pipe(*flags):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "w") as pipe:
                pipe.write(CLEAN)
            return load(["--guard-config", f"/dev/fd/{reading}", *flags], {})[0]

    assert from_pipe() == MEANT
    with pytest.raises(SettingsError, match="it is a pipe, which --guard-watch cannot read again"):
        from_pipe("--guard-watch")
