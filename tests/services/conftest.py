import textwrap
from pathlib import Path

import pytest

CLIENT = """
import json, os, sys, urllib.request
get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
service, path = sys.argv[1:]
addresses = os.environ[f"MUSTER_{service}_ADDRS"].split(",")
print(json.dumps([json.load(get(f"http://{address}{path}")) for address in addresses]))
"""


@pytest.fixture
def job():
    """Writes a job file, in which SERVE NAME is a server and ASK SERVICE PATH a client."""

    def write(cluster, text):
        cluster.write("server.py", Path(__file__).with_name("server.py").read_text())
        cluster.write("client.py", CLIENT)
        text = (
            textwrap.dedent(text)
            .replace("SERVE", "python3 -IS server.py")
            .replace("ASK", "python3 -IS client.py")
        )
        cluster.write("job.yaml", text)
        return "job.yaml", "--on", cluster.on

    return write
