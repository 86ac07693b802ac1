"""A service for tests. It answers with its environment, and leaves a file when it is stopped."""

import http.server
import json
import os
import signal
import socket
import sys
import time

NAME = sys.argv[1]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({**os.environ, "host": socket.gethostname(), "pid": os.getpid()}).encode()
        )
        if self.path == "/die":
            print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", flush=True)
            os._exit(7)


def stop(*_):
    time.sleep(0.3 if NAME == "router" else 0)  # so that stopping all at once would show in the order
    with open(f"stopped-{time.monotonic_ns():020}-{NAME}", "w"):
        os._exit(9)


signal.signal(signal.SIGTERM, stop)
with http.server.HTTPServer(("", int(os.environ["MUSTER_PORT"])), Handler) as server:
    print(f"{NAME} is listening", flush=True)
    server.serve_forever()
