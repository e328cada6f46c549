"""`python -m sglang_guard.inspect.rollout`: the start-up probe that keeps the chart's roll-outs in step.

A router sees only the workers of its own revision, and Kubernetes replaces each role at its own pace, stopping an old
pod for each new one that is ready. Left alone, it would stop the last old prefill before the first new decode is up.
So while another revision is serving, this probe keeps a new pod unready until the traffic can move to its revision.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from sglang_guard.inspect import client
from sglang_guard.inspect.client import Client, at
from sglang_guard.inspect.endpoint import Endpoint, url_of
from sglang_guard.inspect.findings import BadInput, Stopped, printable

_TIMEOUT_S = 20
_GATE = "rollout-gate"  # the container that has this probe


@dataclass(frozen=True)
class Pod:
    name: str
    component: str  # router, prefill or decode
    revision: str
    follower: bool = False  # a node that takes no requests
    up: bool = False  # its other containers have passed their start-up probes
    ready: bool = False
    stopping: bool = False

    @classmethod
    def of(cls, pod: Mapping[str, Any]) -> Pod:
        metadata, labels = pod["metadata"], pod["metadata"]["labels"]
        containers = [each for each in at(pod, "status", "containerStatuses") or () if each["name"] != _GATE]
        conditions = {each["type"]: each["status"] for each in at(pod, "status", "conditions") or ()}
        return cls(
            metadata["name"],
            labels["app.kubernetes.io/component"],
            labels.get("sglang-guard/revision", ""),
            labels.get("sglang-guard/node") == "follower",
            bool(containers) and all(each.get("started") for each in containers),
            conditions.get("Ready") == "True",
            "deletionTimestamp" in metadata,
        )


def obstacle(me: Pod, pods: Sequence[Pod], quorum: Mapping[str, int]) -> str:
    """What this pod must wait for, or nothing. The traffic moves once each role has its quorum of new workers up.

    Fewer than the quorum may become ready before that, which always leaves the old revision a worker of each role.
    """
    serving = {pod.revision for pod in pods if pod.component == "router" and pod.ready}
    staying = [pod for pod in pods if not (pod.stopping or pod.follower)]
    # A revision whose router is only restarting must keep its workers. But no router waits while none serves.
    able = set() if me.component == "router" else _able_to_serve(staying, quorum)
    if serving | able <= {me.revision}:
        return ""  # Outside a roll-out, or with the old revision down, waiting would only prolong an outage.
    up = [pod for pod in staying if pod.revision == me.revision and pod.up]
    counts = Counter(pod.component for pod in up)
    leader = me.name.rpartition("-")[0] if me.follower else me.name
    if counts[me.component] < quorum.get(me.component, 0) and leader in [pod.name for pod in up]:
        return ""
    if me.follower:  # LeaderWorkerSet has no minReadySeconds, so its followers give the routers the time to change
        return "the routers of the other revision to stop"
    if me.revision in serving:
        return ""
    wanted = {**quorum, "router": 1}
    return " and ".join(
        f"{name} ({counts[name]} of {least} up)" for name, least in wanted.items() if counts[name] < least
    )


def _able_to_serve(pods: Sequence[Pod], roles: Iterable[str]) -> set[str]:
    """The revisions that have a router, ready or not, and a ready worker of each role."""
    ready = ({pod.revision for pod in pods if pod.component == role and pod.ready} for role in roles)
    return {pod.revision for pod in pods if pod.component == "router"}.intersection(*ready)


async def _list_pods(http: Client, namespace: str, release: str, token: str) -> list[Pod]:
    url = url_of(os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"], "https")
    selector = f"app.kubernetes.io/name=sglang-guard,app.kubernetes.io/instance={release},app.kubernetes.io/component"
    path = f"/api/v1/namespaces/{namespace}/pods?{urlencode({'labelSelector': selector})}"
    reply = await Endpoint(http, url, token, _TIMEOUT_S).send(path)
    if not isinstance(items := at(reply.json(), "items"), list):
        raise Stopped(f"The request got status {reply.status} and no list of pods.")
    return [Pod.of(item) for item in items]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.rollout",
        description="For the Helm chart: exit with 0 if the pod $POD_NAME may become ready.",
    )
    parser.add_argument("namespace")
    parser.add_argument("release")
    parser.add_argument("folder", type=Path, help="holds the service account's token, and quorum.json")
    options = parser.parse_args(argv)
    try:
        quorum = json.loads((options.folder / "quorum.json").read_text())
        token = (options.folder / "token").read_text().strip()
        pods = client.run(lambda http: _list_pods(http, options.namespace, options.release, token))
        me = {pod.name: pod for pod in pods}[os.environ["POD_NAME"]]
    except Stopped as error:
        problem = f"the Kubernetes API: {error} Can this pod reach it, and may it list pods?"
    except (OSError, ValueError, KeyError, BadInput) as error:
        problem = f"this is not a pod as the chart makes them: {error!r}"
    else:
        waits_for = obstacle(me, pods, quorum)
        problem = waits_for and f"revision {me.revision} is waiting for {waits_for}."
    if problem:
        print(f"Not ready: {printable(problem)}", file=sys.stderr)
    return 1 if problem else 0


if __name__ == "__main__":
    raise SystemExit(main())
