"""A seeded schedule of outages, and a fleet of two prefills and two decodes that undergoes it."""

from __future__ import annotations

import enum
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.lab.cluster import preloaded
from tests.lab.cluster.network import Network
from tests.lab.cluster.processes import Cluster, Worker

ROLES = ("prefill", "decode")
Place = tuple[str, int]  # a role, and which of its two workers
NEVER_ENDED = [(role, 0) for role in ROLES]  # so their memory can be followed through a whole run
_CALM_S = (8.0, 12.0)  # before each outage
_FIRST_S = {"prefill": 0.0, "decode": 15.0}  # so that both decodes see the first prefill go silent
_START_S = 22.0  # allowed for a new worker
_DOWN_S = (3.0, 6.0)  # from a signal to the start of the new worker
_SILENT_S = {"prefill": (38.0, 42.0), "decode": (18.0, 30.0)}  # prefill's outlasts a hold; decode's, a lease


class Kind(enum.Enum):
    FREEZE = "freeze"  # SIGSTOP, then SIGCONT
    PARTITION = "partition"
    KILL = "kill"  # SIGKILL, then a new worker at the same address
    RESTART = "restart"  # SIGTERM first, as in a rollout


_SILENCING = (Kind.FREEZE, Kind.PARTITION)
_REPLACING = (Kind.KILL, Kind.RESTART)


@dataclass(frozen=True)
class Outage:
    kind: Kind
    place: Place
    begins: float
    ends: float


@dataclass(frozen=True)
class Schedule:
    outages: list[Outage]
    seconds: float


def schedule(seed: int, rounds: int) -> Schedule:
    """In each round, each role has one outage of each kind. A prefill's may overlap a decode's.

    Freezes and partitions come first, so that a slow start cannot leave them only a worker that serves nothing yet.
    """
    dice, outages, seconds = random.Random(seed), [], 0.0
    for role in ROLES:
        now = _FIRST_S[role]
        for kind in (kind for kinds in (_SILENCING, _REPLACING) * rounds for kind in dice.sample(kinds, 2)):
            replaced = kind in _REPLACING
            begins = now + dice.uniform(*_CALM_S)
            ends = begins + dice.uniform(*(_DOWN_S if replaced else _SILENT_S[role]))
            outages.append(Outage(kind, (role, 1 if replaced else dice.randrange(2)), begins, ends))
            now = ends + _START_S * replaced
        seconds = max(seconds, now + _CALM_S[1])
    return Schedule(sorted(outages, key=lambda outage: outage.begins), seconds)


class Fleet:
    """Each worker has a host of its own. One that exits by itself is counted and replaced, as a supervisor would."""

    def __init__(self, network: Network, cluster: Cluster, flags: str) -> None:
        self._cluster, self._flags = cluster, flags
        self._hosts = {(role, i): network.host() for role in ROLES for i in range(2)}
        self._signalled: set[Place] = set()
        self.workers: dict[Place, Worker] = {
            place: cluster.worker(place[0], flags, host=host) for place, host in self._hosts.items()
        }
        self.crashes = 0
        preloaded.warm_up(cluster.release)  # so that a replacement starts within its time

    def undergo(self, plan: Schedule, halfway: Callable[[], None]) -> None:
        steps: list[tuple[float, Callable[[], None]]] = [(plan.seconds / 2, halfway), (plan.seconds, lambda: None)]
        for outage in plan.outages:
            steps += [(outage.begins, partial(self._begin, outage)), (outage.ends, partial(self._end, outage))]
        began = time.monotonic()
        for due, step in sorted(steps, key=lambda step: step[0]):
            while time.monotonic() < began + due:
                self.replace_crashed()
                time.sleep(0.05)
            step()

    def replace_crashed(self) -> None:
        for place, worker in self.workers.items():
            if place not in self._signalled and worker.child.poll() is not None:
                self.crashes += 1
                self._say(place, "has exited by itself")
                self._replace(place)

    def _begin(self, outage: Outage) -> None:
        worker = self.workers[outage.place]
        self._say(outage.place, f"{outage.kind.value} begins{'' if worker.is_ready() else ', before it is ready'}")
        match outage.kind:
            case Kind.FREEZE:
                worker.signal(signal.SIGSTOP)
            case Kind.PARTITION:
                self._hosts[outage.place].cut_off()
            case Kind.KILL:
                worker.signal(signal.SIGKILL)
            case Kind.RESTART:
                worker.child.terminate()
        if outage.kind in _REPLACING:
            self._signalled.add(outage.place)

    def _end(self, outage: Outage) -> None:
        self._say(outage.place, f"{outage.kind.value} ends")
        match outage.kind:
            case Kind.FREEZE:
                self.workers[outage.place].signal(signal.SIGCONT)
            case Kind.PARTITION:
                self._hosts[outage.place].reconnect()
            case Kind.KILL | Kind.RESTART:
                self._replace(outage.place)
                self._signalled.remove(outage.place)

    def _replace(self, place: Place) -> None:
        old = self.workers[place]
        old.stop()
        # The new worker's log gets the same name.
        old.log_file = old.log_file.rename(old.log_file.with_suffix(f".until-{time.strftime('%H%M%S')}.log"))
        self.workers[place] = self._cluster.launch(place[0], self._flags, host=self._hosts[place], replaces=old)

    def _say(self, place: Place, what: str) -> None:
        print(f"{time.strftime('%X')} {self.workers[place].log_file.stem}: {what}", flush=True)
