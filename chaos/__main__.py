"""`python -m chaos [SEED...]`: run the campaign, or replay some of its seeds."""

import argparse
import collections
import shutil
import signal
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos.scenario import KINDS, Scenario
from chaos.site import Site
from chaos.trial import Trial

FAILURES = Path("build/chaos")


def arguments():
    parser = argparse.ArgumentParser(prog="python -m chaos", description="Inject faults on the lab.")
    parser.add_argument("seeds", metavar="SEED", type=int, nargs="*", help="replay only these")
    parser.add_argument("--first", type=int, default=0, help="the campaign's first seed (default 0)")
    parser.add_argument(
        "--count", type=int, default=15 * len(KINDS), help="how many seeds (default %(default)s)"
    )
    parser.add_argument("--labs", type=int, default=5, help="how many run side by side (default 5)")
    return parser.parse_args()


def work_through(seeds, outcomes):
    """Take seeds from a queue that other labs share. A trial that breaks down takes its lab with it."""
    while seeds:
        with Site() as site:
            while seeds:
                seed = seeds.popleft()
                kept = FAILURES / str(seed)
                shutil.rmtree(kept, ignore_errors=True)
                try:
                    outcome = Trial(site, Scenario.from_seed(seed)).run(kept)
                except Exception as error:
                    outcomes[seed] = None
                    print(f"{seed:5} BROKE  {Scenario.from_seed(seed)}: {error!r}", flush=True)
                    break
                outcomes[seed] = outcome
                print(describe(seed, outcome), flush=True)
                if outcome.scenario.fault == "stop-controller":
                    break  # a controller that was restarted takes sound nodes for silent, in later trials too


def describe(seed, outcome):
    word = "FAILED" if outcome.violations else "ok" if outcome.struck else "missed"
    head = f"{seed:5} {word:6} {outcome.seconds:3.0f} s  {outcome.scenario} -> {' '.join(outcome.states)}"
    if not outcome.violations:
        return head
    found = [f"{check}: {what}" for check, all_found in outcome.violations.items() for what in all_found]
    details = "\n".join([*found, outcome.transcript, repr(outcome.scenario), f"files: {FAILURES}/{seed}"])
    return f"{head}\n{textwrap.indent(details, ' ' * 8)}"


def summary(outcomes):
    by_fault = collections.defaultdict(list)
    for outcome in outcomes:
        by_fault[outcome.scenario.fault].append(outcome)
    yield "| Fault | Struck | Missed | Every run succeeded | Violations |\n|---|--:|--:|--:|--:|"
    for fault, some in [*sorted(by_fault.items()), ("All", outcomes)]:
        struck = [outcome for outcome in some if outcome.struck]
        succeeded = sum(set(outcome.states) == {"succeeded"} for outcome in struck)
        failed = sum(bool(outcome.violations) for outcome in some)
        yield f"| {fault} | {len(struck)} | {len(some) - len(struck)} | {succeeded} | {failed} |"


def main():
    args, began = arguments(), time.monotonic()
    seeds = collections.deque(args.seeds or range(args.first, args.first + args.count))
    outcomes = {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(args.labs) as pool:
        labs = [pool.submit(work_through, seeds, outcomes) for _ in range(min(args.labs, len(seeds)))]
        try:
            for lab in labs:
                lab.result()
        finally:
            seeds.clear()  # after Ctrl-C, each lab ends its trial and is removed
    print("", *summary(list(filter(None, outcomes.values()))), sep="\n")
    failed = sorted(seed for seed, outcome in outcomes.items() if not outcome or outcome.violations)
    print(f"\n{len(outcomes)} seeds in {time.monotonic() - began:.0f} s")
    if failed:
        print(f'Replay those that failed: make chaos ARGS="{" ".join(map(str, failed))}"')
    if not (struck := any(outcome and outcome.struck for outcome in outcomes.values())):
        print("No fault found its mark, so nothing was tested.")
    return bool(failed) or not struck


if __name__ == "__main__":
    sys.exit(main())
