"""`make soak`: the steady soak, with faults in single requests, and the chaos soak, with outages of whole workers."""

from __future__ import annotations

import argparse
import dataclasses

from sglang_guard.policy.releases import TESTED
from tests.lab import chaos_soak, figures, steady_soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("steady", "chaos"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--release", choices=TESTED, help="soak only this one, and leave the docs alone")
    parser.add_argument("--requests", type=int, default=4000, help="steady: how many go to each fleet")
    parser.add_argument("--fleet", choices=steady_soak.FLEETS, help="steady: run only this, and leave the docs alone")
    parser.add_argument("--rounds", type=int, default=1, help="chaos: how often each role has each kind of outage")
    parser.add_argument("--rate", type=float, default=8, help="chaos: requests per second")
    parser.add_argument("--side", choices=chaos_soak.SIDES, help="chaos: run only this one, and leave the docs alone")
    args = parser.parse_args()
    if args.requests < 10 or args.rounds < 1 or not args.rate >= 1:
        parser.error("--requests must be at least 10, and --rounds and --rate at least 1")
    faults: list[str] = []

    def report(block: str, text: str, found: list[str], publish: bool) -> None:
        faults.extend(f"{block}: {fault}" for fault in found)
        if publish:
            figures.publish("figures.md", block, text)
        else:
            print(text)

    if args.only != "chaos":
        names = [args.fleet] if args.fleet else ["defaults"] if args.release else list(steady_soak.FLEETS)
        fleets = [steady_soak.FLEETS[name] for name in names]
        fleets = [dataclasses.replace(fleet, release=args.release or fleet.release) for fleet in fleets]
        report("soak", *steady_soak.soak(fleets, args.requests, args.seed), publish=not (args.release or args.fleet))
    if args.only != "steady":
        sides = [args.side] if args.side else list(chaos_soak.SIDES)
        outcome = chaos_soak.soak(args.release or TESTED[-1], sides, args.seed, args.rounds, args.rate)
        report("chaos-soak", *outcome, publish=not (args.release or args.side))
    if faults:
        raise SystemExit("\n".join(["The soak failed.", *faults]))


if __name__ == "__main__":
    main()
