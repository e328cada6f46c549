"""The chart's start-up probe and test command, where they need no fleet."""

import pytest

from sglang_guard.inspect import ready, smoke
from sglang_guard.inspect.endpoint import read_keys
from tests.lab.cluster.processes import free_port

KEY = "made-up-" * 5


@pytest.fixture(autouse=True)
def outside_a_pod(monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.delenv("POD_IP", raising=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [KEY, f"{KEY}\r\n", f"\n {KEY} \nan-older-key\n"])
def test_the_signing_key_is_the_first_line_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert read_keys(str(tmp_path / "key"))[0] == KEY


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b" \n", "no key"), (b"key\xff", "not UTF-8")])
def test_an_unusable_signing_key_is_bad_usage(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "key").write_bytes(content)
    assert smoke.main([f"http://127.0.0.1:{free_port()}", f"--tenant-signing-key-file={tmp_path / 'key'}"]) == 2
    assert message in capsys.readouterr().err


def test_nothing_passes_without_a_server(capsys):
    port = free_port()
    assert (ready.main([str(port)]), smoke.main([f"http://127.0.0.1:{port}"])) == (1, 1)
    assert all("a failed or broken connection" in " ".join(text.split()) for text in capsys.readouterr())
