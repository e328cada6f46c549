"""The project's rules, promtool, and a real Prometheus on loopback."""

import os
import subprocess
import time

import requests
import yaml

from tests.lab.cluster.client import eventually
from tests.lab.cluster.processes import Process, free_port
from tests.lab.home import CHECKOUT

RULE_FILE = CHECKOUT / "launch/alerts/rules.yaml"
RULES = [rule for group in yaml.safe_load(RULE_FILE.read_text())["groups"] for rule in group["rules"]]
PATIENCE_S = 120


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout


class Prometheus(Process):
    def __init__(self, folder, jobs):
        port, config = free_port(), folder / "prometheus.yaml"
        self._targets = sum(len(group["targets"]) for job in jobs for group in job["static_configs"])
        intervals = {"scrape_interval": "2s", "evaluation_interval": "2s"}
        config.write_text(yaml.safe_dump({"global": intervals, "rule_files": [str(RULE_FILE)], "scrape_configs": jobs}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
        super().__init__(
            "prometheus", port, ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], os.environ
        )

    def is_ready(self):
        return "Server is ready to receive web requests" in self.log()

    def get(self, route, **parameters):
        reply = requests.get(f"{self.url}/api/v1/{route}", parameters, timeout=PATIENCE_S).json()
        assert reply["status"] == "success", (parameters, reply)
        return reply["data"]

    def query(self, expr, at=None):
        return self.get("query", query=expr, time=at)["result"]

    def _scraped(self, since, at=None):
        return len(self.query(f"up == 1 and timestamp(up) > {since}", at)) == self._targets

    def scrape(self):
        """Wait until every target has been scraped anew."""
        began = time.time()
        assert eventually(lambda: self._scraped(began), PATIENCE_S), self.get("targets")

    def moment(self):
        """A time at which every target's last scrape is new and good. A slow scrape fails after its timestamp."""
        began = time.time()
        while time.time() < began + PATIENCE_S:
            self.scrape()
            at = time.time()
            self.scrape()
            if self._scraped(began, at):
                return at
        raise AssertionError(self.get("targets"))
