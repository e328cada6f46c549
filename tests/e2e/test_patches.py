"""The diffs in patches/, applied to the real releases."""

import json
import py_compile
import re
import shutil
import subprocess

import pytest
import requests

from sglang_guard.policy.releases import TESTED
from tests.lab import home
from tests.lab.cluster.client import Pair, greedy, metric, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

FOLDER = home.CHECKOUT / "patches"
SERIES = json.loads((FOLDER / "series.json").read_text())


def apply(release, site):
    for name in SERIES[release]:
        options = ["-p2", "--fuzz=0", "--no-backup-if-mismatch", "--batch", "--forward"]
        subprocess.run(["patch", *options, "-d", site, "-i", FOLDER / name], check=True)


@pytest.mark.parametrize("release", TESTED)
def test_they_apply_without_fuzz(release, tmp_path):
    text = "".join((FOLDER / name).read_text() for name in SERIES[release])
    files = set(re.findall(r"^\+\+\+ b/python/(\S+)", text, re.M))
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(home.release_folder(release) / file, tmp_path / file)
    apply(release, tmp_path)
    assert files
    for file in files:
        py_compile.compile(tmp_path / file, doraise=True)
        assert (tmp_path / file).read_text() != (home.release_folder(release) / file).read_text()


@pytest.mark.full
@pytest.mark.parametrize("release", TESTED)
def test_a_patched_release_survives_the_incident(release, answers, tmp_path):
    fork = home.copy_release(release, tmp_path)
    apply(release, fork)
    with Cluster(release, path=[fork], launcher=STOCK) as cluster:
        pair = Pair(cluster.worker("prefill", "--chunked-prefill-size 64"), cluster.worker("decode"))
        cluster.wait()
        assert scenarios.honest_answers(pair) == answers
        short = pair.ask(greedy(prompt(400, first=Fault.CUT_PROMPT)))
        assert (short.status, "prefill sent 200 tokens, decode reserved 400" in short.text) == (400, True)
        # Nothing tells decode, so its leg waits; but it never answers from pages that nobody wrote.
        on_prefill, on_decode = pair.legs(greedy(prompt(700)), timeout=2)
        assert (on_prefill.status, on_decode.status != 200) == (400, True)


@pytest.mark.full
def test_the_package_runs_on_a_patched_vendor_build_and_warns(answers, tmp_path):
    fork = home.copy_release("0.5.19", tmp_path)
    apply("0.5.19", fork)
    version = fork / "sglang/_version.py"
    version.write_text(
        version.read_text().replace("'0.5.19'", "'0.5.19+acme.1'").replace('"0.5.19"', '"0.5.19+acme.1"')
    )
    with Cluster("0.5.19", path=[fork]) as cluster:
        pair = Pair(cluster.worker("prefill", "--guard-pool clamp"), cluster.worker("decode"))
        cluster.wait()
        assert scenarios.honest_answers(pair) == answers
        for ids in (
            prompt(700),
            prompt(400, first=Fault.CUT_PROMPT),
            prompt(400, first=Fault.PREFILL_REJECTS),
        ):
            assert pair.ask(greedy(ids), timeout=2).status == 400
        assert "SGLang 0.5.19+acme.1 is not a tested release" in pair.decode.log()
        assert metric(pair.decode.url, "sglang_guard_untested_sglang") == 1
        assert requests.get(f"{pair.decode.url}/guard/status").json()["sglang_tested"] is False
