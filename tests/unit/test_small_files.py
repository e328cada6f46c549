import traceback

import pytest

from sglang_guard import small_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_keys_read_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    (tmp_path / "keys").write_bytes(" one key \n\n\tclé\n".replace("\n", line_end).encode(encoding))
    assert small_files.read_keys(tmp_path / "keys") == ["one key", "clé"]


@pytest.mark.parametrize(("content", "keys"), [(b"", []), (b" \n", []), (b"k" * 4096, ["k" * 4096])], ids=range(3))
def test_a_file_may_be_empty_or_at_the_limit(tmp_path, content, keys):
    (tmp_path / "keys").write_bytes(content)
    assert small_files.read_keys(tmp_path / "keys") == keys


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read it: No such file"),
        (b"made-up\xe9", "not UTF-8 text"),
        ("made-up".encode("utf-16")[:-1], "not UTF-8 text"),
        (b"made-up!" * 512 + b"\n", "larger than the limit of 4 KiB"),
    ],
    ids=range(4),
)
def test_a_failure_gives_its_cause_and_no_content(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as failure:
        small_files.read_keys(tmp_path / "keys")
    shown = "".join(traceback.format_exception(failure.value))
    assert ("made-up" in shown, "0xe9" in shown) == (False, False)
