"""clusters.yaml, and which cluster a job goes to."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from muster.record import states
from muster.record.errors import MusterError
from muster.record.submission import Cluster
from muster.spec import keys, scalars
from muster.spec.document import Node, parse_yaml, read_text
from muster.spec.job import Job
from muster.spec.kinds import ListOf, MapOf, Scalar, Section, given
from muster.spec.paths import Paths
from muster.spec.problems import Invalid, Place, nearest
from muster.spec.scope import Scope, Shared

_FILE_NAME = "clusters.yaml"
_FORMS = "local, slurm, slurm:LOGIN_HOST, ssh:HOSTLIST"


@dataclass(frozen=True)
class Site:
    """A cluster, and what its entry in clusters.yaml adds to a job."""

    cluster: Cluster
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    defaults: Node | None = None
    images: Mapping[str, str] = field(default_factory=dict)
    paths: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[str, ...] = ()
    whole_pool: bool = False  # the hosts were listed for this one job

    def paths_from(self, folder: str) -> Paths:
        return _paths(self.cluster, folder, self.environ)


_SIGNATURES = ListOf(
    Section(
        {
            "cause": keys.choice("cause", states.CAUSES),
            "pattern": keys.PATTERN,
            "advice": Scalar(scalars.text),
        },
        required=["cause", "pattern"],
        make=dict,
    )
)
_CLUSTER = Section(
    {
        "backend": keys.choice("backend", ("local", "slurm", "ssh")),
        "login": keys.WORD,
        "hosts": Scalar(scalars.hosts),
        "gpus_per_node": keys.GPUS,
        "root": keys.LINE,
        "python": keys.LINE,
        "lease": keys.PERIOD,
        "defaults": keys.Raw(),
        "images": MapOf(scalars.line, keys.LINE, given),
        "paths": MapOf(scalars.line, keys.LINE, given),
        "mounts": ListOf(keys.LINE),
        "signatures": _SIGNATURES,
    },
    required=["backend"],
    make=dict,
    hints={"type": "backend", "host": "login", "nodes": "hosts"},
)
_FILE = Section(
    {"default": keys.LINE, "clusters": MapOf(scalars.line, _CLUSTER, given), "signatures": _SIGNATURES}
)


@dataclass(frozen=True)
class _Clusters:
    path: str | None = None
    default: str | None = None
    sites: Mapping[str, Site] = field(default_factory=dict)
    signatures: tuple[dict[str, str], ...] = ()  # for every cluster


def choose_cluster(on: str | None, job: Job | None, environ: Mapping[str, str]) -> Site:
    known = _read(job._folder if job else os.getcwd(), environ)
    place = Place("--on")
    if on is None and job and job._document.get("cluster"):
        on = Scope(Shared(job._document, job._default_name, environ)).fixed("cluster")
        place = job._document.place_of("cluster")
    name = on if on is not None else known.default or _unchosen(environ)
    if name in known.sites:
        return known.sites[name]
    try:
        cluster = _inline(name, known)
    except Invalid as problem:
        raise place.error(problem) from None
    cluster.signatures = list(known.signatures)
    return Site(cluster, environ, whole_pool=cluster.backend == "ssh")


def site_signatures(environ: Mapping[str, str]) -> list[dict[str, str]]:
    """The failure signatures of every cluster, for a log that may have come from any of them."""
    known = _read(os.getcwd(), environ)
    found = [signature for site in known.sites.values() for signature in site.cluster.signatures]
    return list({tuple(signature.items()): signature for signature in (*found, *known.signatures)}.values())


def _unchosen(environ: Mapping[str, str]) -> str:
    if shutil.which("sbatch", path=environ.get("PATH", "")) and not environ.get("SLURM_JOB_ID"):
        raise MusterError(
            "this machine has sbatch and may be a login node: say --on slurm, or --on local to run right here"
        )
    return "local"


def _inline(name: str, known: _Clusters) -> Cluster:
    backend, colon, rest = name.partition(":")
    if name in ("local", "slurm"):
        return Cluster(name, backend)
    if backend == "slurm":
        return Cluster(name, backend, login=scalars.word(rest))
    if backend == "ssh":
        if not colon:
            raise Invalid("ssh needs its hosts, as in ssh:a,b or ssh:g00[33-36]")
        return Cluster(name, backend, hosts=scalars.hosts(rest))
    if guess := nearest(backend, [*known.sites, "local", "slurm", "ssh"]):
        raise Invalid(f"unknown cluster {name!r}; did you mean {guess + colon + rest!r}?")
    named = (
        f"{known.path} has {', '.join(known.sites) or 'none'}" if known.path else f"no {_FILE_NAME} was found"
    )
    raise Invalid(f"unknown cluster {name!r}; use {_FORMS}, or a named cluster ({named})")


def _find(folder: str, environ: Mapping[str, str]) -> str | None:
    if chosen := environ.get("MUSTER_CLUSTERS"):
        chosen = os.path.expanduser(chosen)
        if not os.path.exists(chosen):
            raise MusterError(f"$MUSTER_CLUSTERS names {chosen}, which does not exist")
        return os.path.join(chosen, _FILE_NAME) if os.path.isdir(chosen) else chosen
    configs = filter(None, (environ.get("XDG_CONFIG_HOME"), os.path.join(_home(environ), ".config")))
    folders = (folder, *(os.path.join(config, "muster") for config in configs))
    return next(filter(os.path.exists, (os.path.join(folder, _FILE_NAME) for folder in folders)), None)


def _read(folder: str, environ: Mapping[str, str]) -> _Clusters:
    path = _find(folder, environ)
    if path is None:
        return _Clusters()
    document = parse_yaml(read_text(path), path)
    if document.value == "":
        return _Clusters(path)
    found = given(_environment_only(environ).resolve(_FILE.bind(document, "")))
    signatures = tuple(found.get("signatures", ()))
    sites = {
        name: _site(name, entry, document, signatures, environ)
        for name, entry in found.get("clusters", {}).items()
    }
    known = _Clusters(path, found.get("default"), sites, signatures)
    if known.default and known.default not in sites:
        try:
            _inline(known.default, known)
        except Invalid as problem:
            raise document.place_of("default").error(problem) from None
    return known


def _environment_only(environ: Mapping[str, str]) -> Scope:
    return Scope(Shared(Node({}, ""), "", environ), only=("env",))


def _site(
    name: str,
    entry: dict[str, Any],
    document: Node,
    signatures: tuple[dict[str, str], ...],
    environ: Mapping[str, str],
) -> Site:
    def place(*key: str) -> Place:
        return document.place_of("clusters", name, *key)

    for key, backend in (("login", "slurm"), ("hosts", "ssh")):
        if key in entry and entry["backend"] != backend:
            raise place(key).error(f"only a cluster with `backend: {backend}` has `{key}`")
    if entry["backend"] == "ssh" and "hosts" not in entry:
        raise place().error("`hosts` is required with `backend: ssh`")
    if defaults := entry.get("defaults"):
        keys.JOB.bind(defaults, place("defaults").key)
        if defaults.get("cluster") or not isinstance(defaults.value, dict):
            raise place("defaults").error("expected a mapping of job keys, other than `cluster`")
    own = ("backend", "login", "hosts", "gpus_per_node", "root", "python", "lease")
    cluster = Cluster(name, **{key: entry[key] for key in own if key in entry})
    cluster.signatures = [*entry.get("signatures", ()), *signatures]
    paths = _paths(cluster, os.path.dirname(os.path.abspath(document.source)), environ)
    if cluster.root:
        if paths.home is None and not cluster.root.startswith(("/", "~")):
            raise place("root").error("on another machine, the path must start with / or ~")
        cluster.root = paths.absolute(cluster.root)
    try:
        mounts = tuple(map(paths.mount, entry.get("mounts", ())))
    except Invalid as problem:
        raise place("mounts").error(problem) from None
    images = {alias: paths.image(image) for alias, image in entry.get("images", {}).items()}
    return Site(cluster, environ, defaults, images, entry.get("paths", {}), mounts)


def _paths(cluster: Cluster, folder: str, environ: Mapping[str, str]) -> Paths:
    return Paths(folder, None if cluster.login or cluster.backend == "ssh" else _home(environ))


def _home(environ: Mapping[str, str]) -> str:
    return environ.get("HOME") or os.path.expanduser("~")
