"""What is the ssh backend's own."""

from support import wait_until
from support.runs import asleep, ended, logs, pool, run, sleeper, status, submit, until


def test_the_hostlist_is_the_rank_order(ssh):
    result = ssh.muster("run", "--on", "ssh:node3,node[1-2]", "--", "sh", "-c", "echo $NODE_RANK $(hostname)")
    assert sorted(result.stdout.splitlines()) == ["[node1] 1 node1", "[node2] 2 node2", "[node3] 0 node3"]


def test_all_start_or_none_does(ssh):
    result = ssh.muster("run", "--on", "ssh:node1,node2,nowhere", "--", "touch", "started", check=False)
    assert (result.returncode, "cannot reach nowhere" in result.stderr) == (2, True)
    assert not (ssh.path / "started").exists()
    assert ssh.json("status") == []
    wait_until(lambda: not ssh.processes("__main__.py"))


def test_a_host_without_python_is_named(ssh):
    pool(ssh, python="/no/python")
    result = ssh.muster("run", "--on", "pool", "--", "true", check=False)
    assert (result.returncode, "node1 has no /no/python" in result.stderr) == (2, True)


def test_a_dropped_connection_loses_no_line(ssh):
    pool(ssh, root=f"/scratch/{ssh.marker}")
    count = "n=0; until [ -e go ]; do echo $((n += 1)); sleep 0.01; done; echo end $n"
    name = submit(ssh, f"nodes: 2\nrun: {count}\n")
    for _ in range(2):
        seen = len(logs(ssh, name))
        wait_until(
            lambda seen=seen: len(logs(ssh, name, "--host", "node1")) and len(logs(ssh, name)) > seen + 500
        )
        for process in ssh.processes("-- node2"):
            ssh.kill(process)
    ssh.write("go", "")
    assert ended(ssh, name)["state"] == "succeeded"
    *numbers, last = logs(ssh, name, "--rank", "1").splitlines()
    assert numbers == [str(number) for number in range(1, int(last.split()[1]) + 1)]


def test_a_host_cut_off_past_the_lease_stops_its_own_tasks(ssh):
    pool(ssh, lease="4s")
    name = submit(ssh, f"nodes: 2\nrun: {sleeper(ssh)}\n")
    wait_until(lambda: len(asleep(ssh)) == 2)
    ssh.lab.cut("node2")
    record = ended(ssh, name)
    assert (record["state"], record["cause"], record["host"]) == ("failed", "node_failure", "node2")
    wait_until(lambda: not asleep(ssh))


def test_losing_the_conductors_host(ssh):
    pool(ssh, lease="4s", root=f"/scratch/{ssh.marker}")
    name = submit(ssh, f"nodes: 2\nrun: {sleeper(ssh)}\n")
    wait_until(lambda: len(asleep(ssh)) == 2)
    ssh.lab.off("node1")
    assert until(ssh, name, "lost")["host"] == "node1"
    assert not asleep(ssh)
    ssh.lab.boot("node1")
    wait_until(lambda: status(ssh, name)["evidence"] == "the conductor ended without recording a verdict")


def test_the_client_conducts_hosts_that_cannot_reach_each_other(ssh):
    pool(ssh, root=f"/scratch/{ssh.marker}")
    ssh.lab.root(
        "node1", "ip", "route", "add", "prohibit", ssh.lab.on("node2", "hostname", "-i").stdout.split()[0]
    )
    try:
        ssh.write("job.yaml", "nodes: 2\nrun: hostname | tee $MUSTER_OUTPUT/$NODE_RANK\n")
        result = ssh.muster("run", "job.yaml", "--on", "pool", "--collect", "out")
    finally:
        ssh.lab.root("node1", "ip", "route", "flush", "type", "prohibit")
    assert "this machine conducts the run" in result.stderr
    assert sorted(result.stdout.splitlines()) == ["[node1] node1", "[node2] node2"]
    assert (ssh.path / "out/1").read_text() == "node2\n"
    assert run(ssh, "nodes: 2\nrun: 'true'\n")["dir"].startswith("/scratch")


def test_this_machine_needs_no_ssh_to_itself(local):
    local.write(
        "bin/ssh", "#!/bin/sh\necho 'Permission denied (publickey).' >&2; exit 255\n", executable=True
    )
    env = {"PATH": f"{local.path}/bin:/usr/bin:/bin", "AMBIENT": "1"}
    result = local.muster(
        "run", "--on", f"ssh:{local.hosts[0]}", "--", "sh", "-c", "echo ran $AMBIENT", env=env
    )
    assert result.stdout == "ran\n"
