"""A lab with a small disk that all its hosts share, and a quick view of what runs on it."""

import contextlib
import os
import subprocess
from dataclasses import dataclass

import psutil
from support.lab import Lab

DISK_OPTIONS = "size=16m,mode=1777"
_PODMANS_OWN = ("catatonit -P", "podman pause")  # it keeps the user's namespace, for good


@dataclass
class Process:
    pid: int  # as this machine sees it
    parent: int
    host: str
    command: str

    def signal(self, number):
        """Whether it was still there."""
        try:
            os.kill(self.pid, number)
        except ProcessLookupError:
            return False
        return True


class Site(Lab):
    def __init__(self):
        # An srun that asks just after the controller's restart waits this long before it asks again.
        super().__init__(nodes=3, slurm_conf="SlurmctldTimeout=60")
        self.disk = self.dir.with_suffix(".disk")
        self.environ["LAB_SHARE"] = str(self.disk)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            if os.geteuid() == 0:  # otherwise the lab says what it needs
                self.disk.mkdir(parents=True)
                stack.callback(self.disk.rmdir)
                subprocess.run(["mount", "-t", "tmpfs", "-o", DISK_OPTIONS, "tmpfs", self.disk], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", self.disk])
            super().__enter__()
            self._mounts = stack.pop_all()
        self._user = self.home.stat().st_uid
        self._hosts = {}
        self._watch("login", *self.nodes)
        return self

    def boot_other_cluster(self):
        super().boot_other_cluster()
        self._watch("other")

    def _watch(self, *hosts):
        self._hosts.update({os.stat(f"/run/netns/{self.name}.{host}").st_ino: host for host in hosts})

    def __exit__(self, *_):
        with self._mounts:
            super().__exit__()

    def processes(self, user=None):
        """The live processes on this lab's hosts, oldest first. By default, the ordinary user's."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if not (host := self._hosts.get(os.stat(f"/proc/{pid}/ns/net").st_ino)):
                    continue
                process = psutil.Process(pid)
                command = " ".join(process.cmdline()).strip()  # a zombie has none
                owned = process.uids().real == (self._user if user is None else user)
                if owned and command and not command.endswith(_PODMANS_OWN) and command != "podman":
                    found.append((process.create_time(), pid, Process(pid, process.ppid(), host, command)))
        return [process for *_, process in sorted(found)]

    def containers(self):
        """Those that exist, running or not."""
        listings = {node: self.on(node, "podman", "ps", "-a", "--format={{.Names}}") for node in self.nodes}
        return [f"{node}: container {name}" for node, got in listings.items() for name in got.stdout.split()]

    def jobs(self):
        """Not those that are completing: after a restart, the controller is slow to notice their end."""
        return self.root(
            "login", "squeue", "-h", "-t", "PD,R", "-o", "Slurm job %i %T %r"
        ).stdout.splitlines()

    def is_down(self, node):
        return "down" in self.root("login", "sinfo", "-h", "-n", node, "-o", "%T", check=False).stdout
