"""Names, ports and clocks between hosts."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from muster.record import hostlist
from muster.runtime.check.findings import Finding, Report
from muster.runtime.check.mesh import Mesh

MEET_SECONDS = 30.0  # how far apart the hosts' checks may start
NEIGHBOURS = 8  # each host tries this many others, so the work grows with the hosts and not their square


def names(hosts: list[str], rank: int) -> list[Finding]:
    """Only warnings: a host's name may be an ssh alias, and the job needs no name but MASTER_ADDR."""
    hosts = [host.rpartition("@")[2] for host in hosts]
    if len(set(hosts)) == 1:
        return [Finding("names", "skipped", "only one host")]
    findings = []
    nearby = {hosts[(rank + step) % len(hosts)] for step in range(NEIGHBOURS + 1)}
    if unknown := [host for host in dict.fromkeys(hosts) if host in nearby and not _addresses(host)]:
        findings.append(Finding("names", "warn", f"cannot resolve {hostlist.compress(unknown)}"))
    if all(ipaddress.ip_address(address).is_loopback for address in _addresses(socket.gethostname())):
        message = "its own name resolves to loopback or not at all; gloo needs GLOO_SOCKET_IFNAME then"
        findings.append(Finding("names", "warn", message))
    return findings or [Finding("names", "pass", "the hosts' names resolve")]


def _addresses(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):
        return []


def meet(mesh: Mesh, report: Report) -> dict[int, tuple[str, int]]:
    """Fill in the report's links and clock. Returns the address of each rank that came."""
    port = mesh.listen()
    deadline = time.monotonic() + MEET_SECONDS
    while True:
        try:
            report.clock = mesh.clock(mesh.master) if mesh.rank else 0.0
            present = mesh.gather("ports", port, mesh.size, MEET_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                report.links["0"] = f"{_reason(error)} at {mesh.master[0]}"
                return {}
            time.sleep(0.05)  # the first host may not be listening yet
    if mesh.rank not in present:
        return {}
    ring = sorted(set(present) - {mesh.rank}, key=lambda rank: (rank - mesh.rank) % mesh.size)[:NEIGHBOURS]
    with ThreadPoolExecutor(NEIGHBOURS) as pool:
        errors = pool.map(lambda rank: _knock(mesh, present[rank]), ring)
    report.links = {"0": ""} if mesh.rank else {}
    report.links.update(zip(map(str, ring), errors))
    with contextlib.suppress(OSError):  # keep answering until the others have tried this host too
        mesh.gather("done", None, len(present), MEET_SECONDS)
    return present


def _knock(mesh: Mesh, address: tuple[str, int]) -> str:
    try:
        mesh.clock(address)
    except OSError as error:
        return f"{_reason(error)} at {address[0]}"
    return ""


def _reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
