import pytest

from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.probe import options

URL = "http://127.0.0.1:1"


def parse(*argv, **environ):
    return options.parse([str(word) for word in argv], environ)


def keys(*argv, **environ):
    return tuple(each["authorization"].removeprefix("Bearer ") for each in parse(URL, *argv, **environ).identities)


@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("", "/v1"),
        ("/", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/v1/models", "/v1"),
        ("/team/llm", "/team/llm/v1"),
        ("/v1beta/openai/ ", "/v1beta/openai"),
    ],
)
def test_the_usual_spellings_of_a_url(given, base):
    assert parse(URL + given).url == URL + base


@pytest.mark.parametrize(
    "url",
    [
        *("", "127.0.0.1:1", "ftp://127.0.0.1", "http://", "http://127.0.0.1:99999", "http://[::1", "http://a..b"),
        *(f"{URL}/\x1b", f"{URL}\\@x", "http://me:hunter2@127.0.0.1:1", f"{URL}?key=hunter2", f"{URL}#hunter2"),
    ],
)
def test_a_bad_url_is_named_but_not_repeated(url):
    with pytest.raises(BadInput, match="URL must") as error:
        parse(url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("argv", [[], [URL, "--budget", "0"], [URL, "--limit", "1,5"], [URL, "--timeout", "nan"]])
def test_no_url_or_a_bad_number_is_bad_usage(argv):
    with pytest.raises(SystemExit, match="2"):
        parse(*argv)


def test_numbers_may_have_separators():
    assert parse(URL, "--limit", "1,048,576", "--budget", "30_000_000").limit == 1048576


def test_variables_fill_the_places_that_the_command_line_leaves():
    both = {"PROBE_API_KEY": "a\n", "PROBE_API_KEY_2": "b"}
    assert keys(**both) == ("a", "b")
    assert keys("--api-key", "a", **both) == ("a", "b")
    assert keys("--api-key", "x", "--api-key", "y", **both) == ("x", "y")
    assert keys(PROBE_API_KEY="", PROBE_API_KEY_2="b") == ("b",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", ["aster\nbirch", "aster\r\nbirch\r\n", "\n aster \n\nbirch\n\n"])
def test_key_files_as_people_save_them(tmp_path, encoding, text):
    (path := tmp_path / "keys").write_bytes(text.encode(encoding))
    assert keys("--api-key-file", path) == ("aster", "birch")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no key"),
        (b"a\nBearer hunter2", "a key must be one word"),
        (b"hunter2\xff", "not UTF-8"),
        (b"hunter2\nhunter2", "are the same"),
        (b"hunter2\nb\nc", "3 keys"),
        (b"hunter2" * 10000, "limit of 4 KiB"),
        (None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_key_file_is_explained_without_its_content(tmp_path, content, message):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(BadInput, match=message) as error:
        parse(URL, "--api-key-file", tmp_path / "keys")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "argv",
    [
        ["--api-key", "a", "hunter2"],
        ["--apikey=hunter2"],
        ["--header", "T:", "hunter2"],
        ["--api-key", "hunter2\nX: y"],
    ],
)
def test_a_misplaced_key_is_not_printed(argv):
    with pytest.raises(BadInput) as error:
        parse(URL, *argv)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("argv", "environ", "expected"),
    [
        ([], {}, [{}]),
        (["--header", "X-Tenant: a b "], {}, [{"x-tenant": "a b"}]),
        (["--header", "T: a", "--header", "t:b:c"], {}, [{"t": "a"}, {"t": "b:c"}]),
        (["--header", "T: a"], {"PROBE_HEADERS": "\nU: c\r\nT: b\n\n"}, [{"t": "a", "u": "c"}, {"t": "b", "u": "c"}]),
        (["--header", "Authorization: Basic a"], {}, [{"authorization": "Basic a"}]),
        (
            ["--api-key", "k", "--header", "T: a", "--header", "T: b"],
            {},
            [{"authorization": "Bearer k", "t": "a"}, {"authorization": "Bearer k", "t": "b"}],
        ),
        (
            ["--header", "T: a"],
            {"PROBE_API_KEY": "k", "PROBE_API_KEY_2": "l"},
            [{"authorization": "Bearer k", "t": "a"}, {"authorization": "Bearer l", "t": "a"}],
        ),
    ],
)
def test_what_is_given_once_goes_to_both_identities_and_what_is_given_twice_to_one_each(argv, environ, expected):
    assert list(parse(URL, *argv, **environ).identities) == expected


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        *(([text], "must look like") for text in ("hunter2", "T=hunter2", "T:", ": hunter2", "Bearer hunter2: a")),
        *(([text], "printable ASCII") for text in ("T: hunter2\r\nU: b", "T: hunter2\u20ac", "\u00e9: hunter2")),
        (["T: hunter2", "t: hunter2"], "are the same"),
        (["T: hunter2", "T: b", "T: c"], "more than twice"),
        (["Content-Length: 5"], "sets content-length itself"),
        (["Authorization: hunter2"], "not both"),
    ],
)
def test_a_bad_header_is_explained_without_its_content(headers, message):
    with pytest.raises(BadInput, match=message) as error:
        parse(URL, *(f"--header={header}" for header in headers), PROBE_API_KEY="k")
    assert "hunter2" not in str(error.value)


def test_the_report_is_checked_up_front_and_an_old_one_is_kept(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "report.html"):
        with pytest.raises(BadInput, match="--html"):
            parse(URL, "--html", path)
    (old := tmp_path / "old.html").write_text("old")
    assert parse(URL, "--html", old).html.read_text() == "old"
