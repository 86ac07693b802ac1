from support.runs import run


def test_what_a_probe_prints_is_masked(local):
    job = """
        secrets: [TOKEN]
        services:
          engine: {run: sleep 600, ready: {command: 'echo "401: bad key $TOKEN"; exit 1', timeout: 2s}}
        run: 'true'
    """
    record = run(local, job, env={"TOKEN": "dummy-value-1234"})
    assert "401: bad key ***" in record["evidence"]
    assert not [path for path in local.home.rglob("*.json") if b"dummy-value" in path.read_bytes()]
