#!/usr/bin/python3
"""Stands in for each program of a Dynamo deployment, chosen by the name that it is called by.

Workers register with etcd and frontends look them up there, so an answer shows that every address was right.
"""

import json
import os
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


def ask(url):
    with urlopen(url) as response:
        return json.load(response)


def serve(port, answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer(self.path)).encode())

    ThreadingHTTPServer(("", int(port)), Handler).serve_forever()


def etcd():
    workers = []

    def answer(path):
        if path.startswith("/add/"):
            workers.append(path.removeprefix("/add/"))
        return workers

    serve(flag("--listen-client-urls").rpartition(":")[2], answer)


def nats():
    serve(flag("--port"), str)


def worker():
    socket.create_connection(os.environ["NATS_SERVER"].removeprefix("nats://").split(":")).close()
    address = f"{socket.gethostname()}:{os.environ['DYN_SYSTEM_PORT']}"
    if flag("--node-rank") == "0":
        ask(f"{os.environ['ETCD_ENDPOINTS']}/add/{address}")
    role = f"{flag('--disaggregation-mode')} of {flag('--model-path')} on {flag('--tp-size')} GPUs"
    print(role, flush=True)
    serve(os.environ["DYN_SYSTEM_PORT"], lambda _: role)


def frontend():
    def answer(_):
        workers = ask(os.environ["ETCD_ENDPOINTS"])
        return {"id": flag("--http-port"), "roles": [ask(f"http://{address}") for address in workers]}

    serve(flag("--http-port"), answer)


def benchmark():
    began = time.perf_counter()
    answers = [ask(flag("--base-url") + "/v1/completions") for _ in range(int(flag("--num-prompts")))]
    rate = len(answers) / (time.perf_counter() - began)
    result = {
        "completed": len(answers),
        "output_throughput": rate * int(flag("--random-output-len")),
        "total_token_throughput": rate * (int(flag("--random-input-len")) + int(flag("--random-output-len"))),
        "median_tpot_ms": 1000 / rate,
        "frontends": len({answer["id"] for answer in answers}),
        "roles": ", ".join(sorted(answers[0]["roles"])),
    }
    Path(flag("--output-file")).write_text(json.dumps(result))


PROGRAMS = {"etcd": etcd, "nats-server": nats, "sglang": worker, "frontend": frontend}
PROGRAMS.get(Path(sys.argv[0]).stem, benchmark)()
