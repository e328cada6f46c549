"""The tiny models' tokenizer, and the download of the demo's model from a hub on loopback."""

import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from tests.lab import home
from tests.lab.install import smollm
from tests.unit.http_server import serving

TOKENIZER = home.model_folder("llama") / "tokenizer.json"


def test_the_tokenizer_fills_the_vocabulary_reads_any_text_and_spends_few_tokens_on_english():
    tokenizer = Tokenizer.from_file(str(TOKENIZER))
    assert tokenizer.get_vocab_size() == 49152
    assert tokenizer.encode("<|endoftext|><|im_start|><|im_end|>").ids == [0, 1, 2]
    text = "naïve 世界\t\x00 🙂\r\n"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert len(tokenizer.encode("Every request gets an answer from its own pages").ids) == 9


@pytest.mark.full
def test_the_tokenizer_comes_out_the_same_again(tmp_path):
    from tests.lab.install import models

    models.write_tokenizer(tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (
        home.model_folder("tokenizer") / "tokenizer.json"
    ).read_bytes()


def download(hub, lab):
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(lab / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*"}
    return subprocess.run(
        [sys.executable, "-m", "tests.lab.install.smollm"],
        cwd=home.CHECKOUT,
        env={"PATH": os.environ["PATH"], "GUARD_LAB": str(lab), **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )


def serve_files_and_list_none(request):
    name = request.path.removeprefix(f"/{smollm.NAME}/resolve/main/")
    if name not in smollm.FILES:
        return request.reply(403)
    body = b"" if request.command == "HEAD" else name.encode()
    return request.reply(200, body, **{"Content-Length": len(name), "ETag": f'"{name}"', "X-Repo-Commit": "0" * 40})


def test_a_hub_that_lists_no_files_is_enough_and_is_asked_only_once(tmp_path):
    with serving(serve_files_and_list_none) as hub:
        done = download(hub, tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        assert [(tmp_path / "models/smollm" / name).read_text() for name in smollm.FILES] == list(smollm.FILES)
        hub.seen.clear()
        assert (download(hub, tmp_path).returncode, hub.seen) == (0, [])


def hang_up(request):
    request.close_connection = True


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        pytest.param(lambda request: request.reply(403), "HTTP 403", id="refused"),
        pytest.param(lambda request: request.reply(200, Content_Type="text/html"), "X-Repo-Commit", id="not a hub"),
        pytest.param(hang_up, "disconnected", id="hung up"),
    ],
)
def test_a_failed_download_gives_one_line(tmp_path, act, cause):
    with serving(act) as hub:
        done = download(hub, tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith(f"Could not download config.json of {smollm.NAME}")) == (1, True)
    assert cause in line
    assert str(tmp_path / "models/smollm") in line
