"""A container image made of this machine's busybox, in each runtime's form. Nothing is ever pulled."""

import contextlib
import shutil
import subprocess

from support import tools
from support.background import Background
from support.waiting import wait_until

NAME = "localhost/muster-test"
SOCKET = "unix:///tmp/podman.sock"
# The image has no bash and no Python. Mounting this lends it the host's.
HOST_PROGRAMS = "/usr:/usr:ro"
_PATH = "/usr/bin:/bin"


def for_podman(lab, nodes):
    """Its user, entry point and COLOR are all ones that a task must not get."""
    settings = [
        f"ENV PATH={_PATH}",
        "ENV COLOR=image",
        "ENV SHAPE=image",
        "USER 1234",
        'ENTRYPOINT ["false"]',
    ]
    script = f'podman image exists {NAME} || tar -C "$0" -c . | podman import "$@" - {NAME}'
    for node in nodes:
        lab.on(node, "sh", "-c", script, _root_folder(lab), *(f"--change={line}" for line in settings))
    return NAME


def for_apptainer(lab):
    tools.require("apptainer")
    image = lab.home / "muster-test.sif"
    if not image.exists():
        lab.on(lab.nodes[0], "apptainer", "build", image, _root_folder(lab))
    return str(image)


@contextlib.contextmanager
def podman_sockets(lab, nodes):
    """Serve Docker's API from podman, at SOCKET on each node."""
    tools.require("docker")
    with contextlib.ExitStack() as stack:
        for node in nodes:
            command = lab.command(node, "podman", "system", "service", "--time=0", SOCKET)
            stack.callback(Background(command, env=lab.environ, cwd="/").close)
        for node in nodes:
            wait_until(lambda: not lab.on(node, "docker", "-H", SOCKET, "ps", check=False).returncode)  # noqa: B023
        yield


def _root_folder(lab):
    root = lab.home / "muster-test-root"
    if root.exists():
        return root
    for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", "usr", "var/tmp", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    busybox = shutil.copy(tools.require("busybox"), root / "bin")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    for folder in ("lib", "lib64"):
        (root / folder).symlink_to(f"usr/{folder}")
    (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / ".singularity.d/env/10-docker2singularity.sh").write_text(
        f'export PATH={_PATH} COLOR="${{COLOR:-image}}" SHAPE="${{SHAPE:-image}}"\n'
    )
    return root
