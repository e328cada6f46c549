"""The runbook's steps from an alert that fires on a real Prometheus to the gateway's request and its tenant."""

import json
import re
import subprocess

import pytest

from tests.deploy.prometheus import Prometheus
from tests.e2e.tenants import SECRET, SIGNING_KEY, signed
from tests.lab import home
from tests.lab.cluster.client import eventually, greedy, post, prompt
from tests.lab.cluster.processes import Cluster
from tests.lab.faults.injected import Fault

pytestmark = pytest.mark.full
HEADER = "x-request-id-tenant"
TENANTS = ["aster", "birch", "cedar"]
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@pytest.mark.parametrize(("release", "kind"), [("1.0.1", "smg"), ("0.5.19", "sglang-router")])
def test_from_an_alert_to_the_tenant(tmp_path, release, kind):
    (secret := tmp_path / "secret").write_text(SECRET)
    (key := tmp_path / "key").write_text(SIGNING_KEY)
    flags = f"--max-total-tokens 2048 --guard-tenant-source header:{HEADER}"
    flags += f" --guard-tenant-secret-file {secret} --guard-tenant-signing-key-file {key}"
    with Cluster(release) as cluster:
        workers = {role: cluster.worker(role, flags) for role in ("prefill", "decode")}
        router = cluster.router(kind, *workers.values(), flags="--disable-retries")
        targets = [{"targets": [f"127.0.0.1:{each.port}"], "labels": {"pod": role}} for role, each in workers.items()]
        prometheus = Prometheus(tmp_path, [{"job_name": "fleet", "static_configs": targets}])
        try:
            prometheus.wait()
            prometheus.scrape()
            for name in TENANTS:
                headers = {HEADER: signed(name), "x-request-id": f"gateway-{TENANTS.index(name)}"}
                headers["traceparent"] = f"00-{TRACE_ID}-b7ad6b7169203331-01"
                body = greedy(prompt(60, first=Fault.CUT_PROMPT if name == "birch" else None))
                assert (post(f"{router.url}/generate", body, headers=headers).status == 200) == (name != "birch")

            def firing():
                return [alert for alert in prometheus.get("alerts")["alerts"] if alert["state"] == "firing"]

            assert eventually(firing, 60)
            (alert,) = firing()
        finally:
            prometheus.stop()
        log = workers[alert["labels"]["pod"]].log()

    page, _, anchor = alert["annotations"]["runbook_url"].partition("#")
    assert f"\n## {anchor}\n" in (home.CHECKOUT / page).read_text().lower()
    refusals = map(json.loads, re.findall(r"sglang_guard refusal (\{.*\})", log))
    (line,) = [refusal for refusal in refusals if refusal["reason"] == alert["labels"]["reason"]]
    assert (line["x_request_id"], line["trace_id"], "birch" in log) == ("gateway-1", TRACE_ID, False)
    command = [home.PYTHON, "-m", "sglang_guard.cli", "pseudonym", "--secret-file", secret, "--find", line["tenant"]]
    found = subprocess.run(command, input="\n".join(TENANTS), capture_output=True, text=True, check=True)
    assert TENANTS[int(found.stdout) - 1] == "birch"
