"""Each of the campaign's checks can fail."""

import dataclasses
import json

import pytest

from chaos import checks
from chaos.scenario import KINDS, Scenario
from chaos.trial import Trial

SUCCEEDED = {"id": "r", "state": "succeeded", "cause": None, "evidence": None, "attempts": 1}
FAILED = {**SUCCEEDED, "state": "failed"}
LOST = {**SUCCEEDED, "state": "lost"}


def ledger(*lines):
    """Each line is `ATTEMPT EVENT VALUE`, of the only task of the run `r`."""
    return [checks.Entry.parse(f"r {line[0]} 0 node1 {line[2:]}") for line in lines]


SOUND = checks.Evidence(
    runs=1,
    tasks=1,
    attempts_allowed=2,
    ledger=ledger("1 start 0", "1 said 1", "1 said 2", "1 said 3", "1 exit 0"),
    records=[SUCCEEDED],
    logs="<r 1 0 1> <r 1 0 2> <r 1 0 3>",
)
OVERLAP = ledger("1 start 0", "2 start 0", "1 exit 0", "2 exit 0")


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, None),
        ({"ledger": ledger("1 start 0", "1 exit 3")}, "false_success"),
        ({"tasks": 2}, "false_success"),
        ({"runs": 2, "successes": ["wait"]}, "false_success"),
        ({"ledger": OVERLAP}, "started_twice"),
        ({"ledger": OVERLAP, "isolated": {"node1"}}, None),
        ({"attempts_allowed": 0}, "started_twice"),
        ({"logs": "", "host_logs": SOUND.logs, "disk_was_full": True, "unpiped": True}, "lost_lines"),
        ({"logs": "", "host_logs": SOUND.logs, "records": [FAILED]}, None),
        ({"logs": "<r 1 0 1>", "unpiped": True, "records": [FAILED]}, None),
        ({"logs": "<r 1 0 2> <r 1 0 3>", "unpiped": True, "records": [FAILED]}, "lost_lines"),
        ({"records": [{**SUCCEEDED, "state": "unknown"}]}, "no_final_state"),
        ({"records": []}, "no_final_state"),
        ({"cancelled": True}, "no_final_state"),
        ({"hooks": ["r", "r"]}, "started_twice"),
        ({"sightings": [FAILED, SUCCEEDED]}, "final_state_changed"),
        ({"sightings": [FAILED, {**FAILED, "cause": "disk"}], "records": [FAILED]}, "final_state_changed"),
        ({"sightings": [FAILED, SUCCEEDED], "before_rerun": [FAILED]}, None),
        ({"before_rerun": [SUCCEEDED], "records": [FAILED]}, "final_state_changed"),
        ({"records": [LOST]}, "lost_untouched"),
        ({"records": [LOST], "reach": 1}, None),
        ({"hung": ["wait"]}, "no_final_state"),
        ({"late_starts": ledger("1 start 0")}, "no_final_state"),
        ({"records": [FAILED], "must_succeed": True}, "needless_failure"),
    ],
)
def test_a_check_fails_on_its_own_kind_of_evidence(change, broken):
    change = {"sightings": change.get("records", SOUND.records), **change}
    assert list(checks.violations(dataclasses.replace(SOUND, **change))) == ([broken] if broken else [])


def test_a_trial_finds_real_damage(site):
    def sabotage(trial):
        [state], [log] = trial.files("state.json"), trial.files("node-0.log")
        record = json.loads(state.read_text())
        state.write_text(json.dumps({**record, "state": "succeeded", "verdict": {"state": "succeeded"}}))
        log.write_text("Traceback (most recent call last):\n")
        twin = {"MUSTER_RUN": trial.ledger()[0].run, "MUSTER_ATTEMPT": 1, "NODE_RANK": 0}
        trial.cleanup.callback(trial.seat.start("sh", "work.sh", env={**twin, "MUSTER_HOSTS": "node1"}).close)
        return True

    scenario = Scenario("sabotage", moment="over", fails=True, victim=1)
    outcome = Trial(site, scenario, sabotage, linger=1).run()
    assert set(outcome.violations) >= {
        "false_success",
        "started_twice",
        "left_behind",
        "lost_lines",
        "traceback",
        "final_state_changed",
    }


def test_a_trial_finds_a_run_that_was_lost_beyond_the_faults_reach(site):
    def unconfessed(trial):
        trial.site.off("node1")
        trial.site.boot("node1")
        return True

    assert "lost_untouched" in Trial(site, Scenario("sabotage"), unconfessed).run().violations


def test_a_fault_does_not_count_when_the_job_never_ran(site):
    trial = Trial(site, Scenario("sabotage", per="no such thing"), lambda _: True)
    assert not trial.run().struck


def test_a_seed_gives_one_scenario_and_a_few_seeds_give_every_fault():
    scenarios = [Scenario.from_seed(seed) for seed in range(len(KINDS))]
    assert scenarios == [Scenario.from_seed(seed) for seed in range(len(KINDS))]
    assert {scenario.fault for scenario in scenarios} == {kind.fault for kind in KINDS}
