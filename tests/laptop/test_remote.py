"""Every command from a host that has neither the cluster's files nor its Slurm commands."""

import re

from support import wait_until


def logins(lab):
    return (lab.dir / "log/sshd-login.log").read_text().count("Accepted publickey")


def test_every_command_works_through_a_jump_host_on_one_connection(laptop, lab, request):
    config = lab.laptop_home / ".ssh/config"
    config.write_text("Host cluster\n  HostName login\n  ProxyJump node4\n")
    request.addfinalizer(config.unlink)
    root = f"/home/lab/{laptop.marker} root"
    laptop.write("clusters.yaml", f"clusters: {{far: {{backend: slurm, login: cluster, root: {root}}}}}")
    laptop.write(
        "job.yaml",
        """
        name: far
        cluster: far
        code: .
        pass_env: [PASSED]
        results: {files: [result.json]}
        run: |
          echo "attempt $MUSTER_ATTEMPT $PASSED ${STRAY:-clean}"
          echo '{"accuracy": 0.5}' > "$MUSTER_OUTPUT/result.json"
          test $MUSTER_ATTEMPT != 1 || python3 -c 'import no_such_module'
          sleep 600
        """,
    )
    env, before = {"PASSED": "passed", "STRAY": "stray"}, logins(lab)

    run_id = laptop.muster("submit", "job.yaml", env=env).stdout.strip()
    [run] = laptop.json("wait", run_id)
    assert (run["state"], run["cause"]) == ("failed", "environment")
    assert run["dir"].startswith(root)
    assert "attempt 1 passed clean" in laptop.muster("logs", "far").stdout
    assert laptop.json("status", run["job_id"])[0]["id"] == run_id
    assert laptop.json("diagnose", run_id)[0]["cause"] == "environment"
    assert laptop.json("report", run_id)[0]["accuracy"] == 0.5
    laptop.muster("collect", run_id, "collected")
    assert list((laptop.path / "collected").rglob("result.json"))
    laptop.muster("rerun", run_id, env=env)
    wait_until(lambda: laptop.json("status", run_id)[0]["state"] == "running")
    assert laptop.json("cancel", run_id)[0]["state"] == "cancelled"

    assert logins(lab) == before + 1


def test_follow_and_wait_ride_out_a_cut_network(laptop, lab):
    stop, progress = lab.home / f"{laptop.marker}.stop", lab.home / f"{laptop.marker}.progress"
    count = f'until [ -e {stop} ]; do echo "line $((++n))"; echo $n >> {progress}; sleep 0.05; done'
    job = laptop.write("job.yaml", f"code: .\nrun: {count}")
    run_id = laptop.muster("submit", job, "--on", laptop.on).stdout.strip()
    follow, wait = laptop.spawn("logs", run_id, "--follow"), laptop.spawn("wait", run_id)
    wait_until(lambda: "line 5" in follow.stdout)

    lab.cut("laptop")
    [unreachable] = laptop.json("status", run_id)
    stop.touch()
    lab.join("laptop")

    assert unreachable["state"] == "unknown"
    assert wait.wait().returncode == 0
    assert re.findall(r"line (\d+)", follow.wait().stdout) == progress.read_text().split()
