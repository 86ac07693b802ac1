"""What must hold after any fault. Each check is a pure function that yields what is wrong."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

FINAL = {"succeeded", "failed", "cancelled", "skipped", "lost"}


class Entry(NamedTuple):
    """A line of the ledger that work.sh writes."""

    run: str
    attempt: int
    rank: int
    host: str
    event: str  # start, said or exit
    value: int

    @classmethod
    def parse(cls, line):
        run, attempt, rank, host, event, value = line.split()
        return cls(run, int(attempt), int(rank), host, event, int(value))

    @property
    def task(self):
        return f"rank {self.rank} of {self.run}, attempt {self.attempt}"

    @property
    def log_line(self):
        return f"<{self.run} {self.attempt} {self.rank} {self.value}>"


@dataclass
class Evidence:
    runs: int
    tasks: int  # of each attempt
    attempts_allowed: int
    ledger: list[Entry] = field(default_factory=list)
    records: list[dict] = field(default_factory=list)  # of the last `muster status`
    sightings: list[dict] = field(default_factory=list)  # every record that any command gave
    before_rerun: list[dict] | None = None  # those given before a `rerun` that may start runs again
    hooks: list[str] = field(default_factory=list)  # the run of each `always` hook that ran
    successes: list[str] = field(default_factory=list)  # the `run` and `wait` commands that exited 0
    hung: list[str] = field(default_factory=list)  # commands that did not return
    late_starts: list[Entry] = field(default_factory=list)  # after `wait` had said that all was over
    leftovers: list[str] = field(default_factory=list)
    logs: str = ""  # as `muster logs` prints them
    host_logs: str = ""  # on the own disks of hosts that share no file system
    messages: dict[str, str] = field(default_factory=dict)  # all else that Muster wrote, by source
    # What the fault excuses or demands:
    unpowered: set[str] = field(default_factory=set)  # hosts that lost their power
    isolated: set[str] = field(default_factory=set)  # hosts that nobody could tell to stop
    unpiped: bool = False  # a task's newest lines may have been in a pipe whose reader died
    disk_was_full: bool = False
    cleaned: bool = False
    cancelled: bool = False  # `cancel` exited 0 while the tasks could not finish
    reach: int = 0  # how many runs the fault can have touched
    must_succeed: bool = False

    def completed(self, run):
        """Whether every task of the run's last attempt exited 0."""
        entries = [entry for entry in self.ledger if entry.run == run]
        last = max((entry.attempt for entry in entries), default=0)
        ranks = {e.rank for e in entries if (e.attempt, e.event, e.value) == (last, "exit", 0)}
        return len(ranks) == self.tasks


def false_success(evidence):
    claimed = {record["id"] for record in evidence.sightings if record["state"] == "succeeded"}
    for run in sorted(claimed):
        if not evidence.completed(run):
            yield f"{run} was said to have succeeded, and its tasks did not"
    if sum(map(evidence.completed, {entry.run for entry in evidence.ledger})) < evidence.runs:
        yield from (f"`{command}` exited 0" for command in evidence.successes)


def started_twice(evidence):
    starts = collections.Counter(entry.task for entry in evidence.ledger if entry.event == "start")
    yield from (f"{task} started {count} times" for task, count in starts.items() if count > 1)
    attempts = collections.defaultdict(set)
    overlapping = set()
    for entry in evidence.ledger:
        attempts[entry.run].add(entry.attempt)
        if entry.attempt < max(attempts[entry.run]) and entry.host not in evidence.isolated:
            overlapping.add(entry.task)
    yield from (f"{task} went on beside a later attempt" for task in sorted(overlapping))
    for run, made in attempts.items():
        if len(made) > evidence.attempts_allowed:
            yield f"{run} made {len(made)} attempts, where {evidence.attempts_allowed} were allowed"
    for run, count in collections.Counter(evidence.hooks if evidence.before_rerun is None else ()).items():
        if count > 1:
            yield f"the hook of {run} ran {count} times"


def left_behind(evidence):
    yield from evidence.leftovers


def lost_lines(evidence):
    if evidence.cleaned:
        return
    succeeded = {(run["id"], run["attempts"]) for run in evidence.records if run["state"] == "succeeded"}
    missing = collections.defaultdict(list)
    said = [entry for entry in evidence.ledger if entry.event == "said"]
    for entry in said:
        strict = (entry.run, entry.attempt) in succeeded
        if entry.log_line in evidence.logs:
            continue
        if strict or not (entry.log_line in evidence.host_logs or evidence.disk_was_full):
            missing[entry.task, strict].append(entry.value)
    newest = {entry.task: entry.value for entry in said}
    for (task, strict), lines in missing.items():
        if strict or not evidence.unpiped or lines[0] < newest[task] - 1:
            yield f"{task} lost lines {lines}"


def no_final_state(evidence):
    yield from (f"`{command}` did not return" for command in evidence.hung)
    yield from (f"{r['id']} is still {r['state']}" for r in evidence.records if r["state"] not in FINAL)
    yield from (f"{entry.task} started after the run was said to be over" for entry in evidence.late_starts)
    for record in evidence.records if evidence.cancelled else ():
        if record["state"] != "cancelled":
            yield f"`cancel` exited 0, and {record['id']} is {record['state']}"
    if not evidence.cleaned:
        unlisted = {entry.run for entry in evidence.ledger} - {record["id"] for record in evidence.records}
        yield from (f"{run} ran, and `muster status` does not know it" for run in sorted(unlisted))


def final_state_changed(evidence):
    """`rerun` starts again only what did not succeed, so a success stands even then."""
    settled = evidence.sightings if evidence.before_rerun is None else evidence.before_rerun
    succeeded = {record["id"] for record in settled if record["state"] == "succeeded"}
    said = collections.defaultdict(dict)  # as sets that keep their order
    for record in [*settled, *(record for record in evidence.records if record["id"] in succeeded)]:
        if record["state"] in FINAL:
            said[record["id"]][describe(record)] = None
    yield from (f"{run} was both {' and '.join(states)}" for run, states in said.items() if len(states) > 1)


def lost_untouched(evidence):
    lost = sorted({record["id"] for record in evidence.sightings if record["state"] == "lost"})
    if len(lost) > evidence.reach:
        yield f"the fault touched at most {evidence.reach} runs, and these were lost: {', '.join(lost)}"


def needless_failure(evidence):
    for record in evidence.records if evidence.must_succeed else ():
        if record["state"] != "succeeded":
            yield f"{record['id']} is {record['state']} ({record['cause']}): {record['evidence']}"


def traceback(evidence):
    for source, text in evidence.messages.items():
        if "Traceback (most recent call last)" in text:
            yield f"{source}:\n{text[text.index('Traceback (most') :][:2000]}"


CHECKS = (
    false_success,
    started_twice,
    left_behind,
    lost_lines,
    no_final_state,
    final_state_changed,
    lost_untouched,
    needless_failure,
    traceback,
)


def describe(record):
    return ":".join(filter(None, [record["state"], record["cause"]]))


def violations(evidence):
    """By the name of the check."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}
