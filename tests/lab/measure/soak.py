"""`make soak`: faults in single requests (steady), in SGLang's bookkeeping (ownership) and of whole workers (chaos)."""

from __future__ import annotations

import argparse
import dataclasses
import itertools

from sglang_guard.policy.releases import TESTED
from tests.lab.measure import chaos_soak, figures, ownership_soak, steady_soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("steady", "ownership", "chaos"))
    parser.add_argument("--seed", type=int, default=1, help="the chaos soak also runs with the next two")
    parser.add_argument("--release", choices=TESTED, help="soak only this one, and leave the docs alone")
    parser.add_argument("--requests", type=int, default=4000, help="steady: how many go to each fleet")
    parser.add_argument("--fleet", choices=steady_soak.FLEETS, help="steady: run only this, and leave the docs alone")
    parser.add_argument(
        "--shape", choices=ownership_soak.NAMES, nargs="+", help="ownership: only these, and leave the docs alone"
    )
    parser.add_argument("--rounds", type=int, default=1, help="chaos: how often each role has each kind of outage")
    parser.add_argument("--rate", type=float, default=4, help="chaos: requests per second, to each fleet")
    choices = {"router": chaos_soak.ROUTERS, "settings": chaos_soak.SETTINGS, "side": tuple(chaos_soak.SIDES)}
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, help="chaos: run only this one, and leave the docs alone")
    args = parser.parse_args()
    if args.requests < 10 or args.rounds < 1 or not args.rate >= 1:
        parser.error("--requests must be at least 10, and --rounds and --rate at least 1")
    faults: list[str] = []

    def report(block: str, text: str, found: list[str], publish: bool) -> None:
        faults.extend(f"{block}: {fault}" for fault in found)
        if publish:
            figures.publish(block, text)
        else:
            print(text)

    if args.only in (None, "steady"):
        names = [args.fleet] if args.fleet else ["defaults"] if args.release else list(steady_soak.FLEETS)
        fleets = [steady_soak.FLEETS[name] for name in names]
        fleets = [dataclasses.replace(fleet, release=args.release or fleet.release) for fleet in fleets]
        report("soak", *steady_soak.soak(fleets, args.requests, args.seed), publish=not (args.release or args.fleet))
    if args.only in (None, "ownership"):
        outcome = ownership_soak.soak(args.shape or ownership_soak.NAMES, 20_000, args.seed)
        report("ownership-soak", *outcome, publish=not args.shape)
    if args.only in (None, "chaos"):
        chosen = [getattr(args, name) for name in choices]
        routers, settings, sides = (
            [one] if one else every for one, every in zip(chosen, choices.values(), strict=True)
        )
        cases = itertools.product(routers, settings, range(args.seed, args.seed + 3), sides)
        outcome = chaos_soak.soak(
            [chaos_soak.Case(*case) for case in cases], args.release or TESTED[-1], args.rounds, args.rate
        )
        report("chaos-soak", *outcome, publish=not (args.release or any(chosen)))
    if faults:
        raise SystemExit("\n".join(["The soak failed.", *faults]))


if __name__ == "__main__":
    main()
