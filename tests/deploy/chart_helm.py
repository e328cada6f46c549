"""Real Helm, run on the chart."""

import json
import os
import subprocess
import tempfile

import yaml

from sglang_guard import config
from tests.lab.home import CHECKOUT
from tests.lab.install.deploy_tools import BIN

CHART = CHECKOUT / "launch/helm/sglang-guard"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
EVERYTHING = CHECKOUT / "tests/deploy/chart_everything.yaml"


class Refused(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Helm's output. It sees no cluster but the one given, whatever the developer's own settings are."""
    done = subprocess.run(
        [BIN / "helm", *arguments, *(["--values", "-"] if values else [])],
        input=json.dumps(values),
        env={"KUBECONFIG": str(kubeconfig), "HOME": str(BIN.parent)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def render(*files, release="fleet", chart=CHART, **values):
    """The objects, by "Kind/name without the release"."""
    text = helm("template", release, chart, *(f"--values={file}" for file in files), values=values)
    objects = [found for found in yaml.load_all(text, yaml.CSafeLoader) if found]
    named = {f"{found['kind']}/{found['metadata']['name'].removeprefix(f'{release}-')}": found for found in objects}
    assert len(named) == len(objects)
    return named


def pods(objects):
    """Each pod or pod template, by its component; a LeaderWorkerSet's followers as "ROLE-follower"."""
    found = {}
    for key, thing in objects.items():
        kind, name = key.split("/")
        if kind == "Pod":
            found[name] = thing
        elif kind == "Deployment":
            found[name] = thing["spec"]["template"]
        elif kind == "CronJob":
            found[name] = thing["spec"]["jobTemplate"]["spec"]["template"]
        elif kind == "LeaderWorkerSet":
            group = thing["spec"]["leaderWorkerTemplate"]
            found[name], found[f"{name}-follower"] = group["leaderTemplate"], group["workerTemplate"]
    return found


def container(pod):
    """The chart's own container. Sidecars follow it."""
    return pod["spec"]["containers"][0]


def command_line(objects, name):
    """The guard's settings and SGLang's arguments, as this worker would read them with its settings file."""
    file = objects.get(f"ConfigMap/{name.removesuffix('-follower')}-settings", {"data": {"settings.yaml": ""}})
    with tempfile.NamedTemporaryFile("w") as here:
        print(file["data"]["settings.yaml"], file=here, flush=True)
        words = container(pods(objects)[name])["args"]
        return config.load([word.replace("/etc/sglang-guard/settings.yaml", here.name) for word in words], {})


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )
