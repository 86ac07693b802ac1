"""What an `upload` entry means."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from muster.record.errors import MusterError
from muster.record.plan import Upload

_BUCKET = re.compile(r"(?P<name>[A-Za-z0-9._-]+)(?:/(?P<prefix>.*))?", re.DOTALL)
_REPOSITORY = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?!(?:model|dataset|space)s/)(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>[^/]+))?(?:/(?P<prefix>.*))?",
    re.ASCII | re.DOTALL,
)


class Postponed(Exception):
    """It cannot be done here or now, and may work elsewhere or later."""


class Refused(Exception):
    """The destination said no."""


@dataclass(frozen=True)
class Store:
    """A bucket, a repository or a folder. Runs that go to an equal one share a connection."""

    scheme: str  # s3, hf or folder
    name: str
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    kind: str | None = None  # of a repository
    revision: str | None = None


def check_destination(upload: Upload) -> None:
    """Refuse an entry that could never work, before anything is submitted."""
    locate(upload, {})


def locate(upload: Upload, env: Mapping[str, str]) -> tuple[Store, list[str]]:
    """The store and the folders inside it. `env` is the job's, which outranks this process's own."""
    scheme, separator, rest = upload.to.partition("://")
    endpoint = upload.endpoint_url
    if "@" in (endpoint or "") or (separator and re.match(r"[^/]*:.*@", rest)):
        raise MusterError("upload: a URL must not hold credentials; name them under `secrets`")
    if endpoint and not re.match(r"https?://[^/\s]+", endpoint):
        raise MusterError(f"upload: endpoint_url {endpoint!r} must start with http:// or https://")

    if upload.to.startswith("/") or not separator:
        return Store("folder", upload.to), []
    if scheme == "s3":
        found = _match(_BUCKET, upload.to, "s3://BUCKET/PREFIX")
        endpoint = endpoint or env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
        region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
        store = Store("s3", found["name"], endpoint, region, env.get("AWS_PROFILE"))
    elif scheme == "hf":
        found = _match(_REPOSITORY, upload.to, "hf://OWNER/REPO/PATH or hf://datasets/OWNER/REPO/PATH")
        endpoint = endpoint or env.get("HF_ENDPOINT")
        revision = found["revision"] and unquote(found["revision"])
        store = Store("hf", found["name"], endpoint, kind=found["kind"] or "model", revision=revision)
    else:
        raise MusterError(f"upload: {upload.to!r} is not an s3:// URL, an hf:// URL or a folder")

    folders = [part for part in (found["prefix"] or "").split("/") if part not in ("", ".")]
    if ".." in folders:
        raise MusterError(f"upload: {upload.to!r} must not hold '..'")
    return store, folders


def in_unicode(name: str) -> str:
    """A file's name may be any bytes, and an object's may not."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _match(pattern: re.Pattern[str], url: str, form: str) -> re.Match[str]:
    if found := pattern.fullmatch(url.partition("://")[2]):
        return found
    raise MusterError(f"upload: {url!r} must look like {form}")
