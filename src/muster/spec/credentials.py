"""Credentials that a job does not declare as secrets. A yes refuses the job, so in doubt it is no."""

from __future__ import annotations

import re

from muster.record.secrets import looks_like_credential

_ISSUED = re.compile(
    r"""\b(?: hf_ | gh[pousr]_ | github_pat_ | (?:glpat|sk|nvapi|xox[abps])- | AIza ) (?P<body>[\w-]{20,})
        | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b(?<!EXAMPLE) | \beyJ[\w-]{10,}\.eyJ[\w.-]+
        | -----BEGIN[ A-Z]*PRIVATE\ KEY-----(?:\s|\\n)*[\w+/]{20}
        | ://[^/\s:@]+:(?P<password>[\w%.+~!*=-]+)@(?!sha256:)""",
    re.VERBOSE | re.ASCII,
)
_FILE = re.compile(r"(?:\.{0,2}/|~|\w+://).*|.*\.(?:json|txt|pem|key|ya?ml)")
# How many random characters in a row make one.
_TOKEN = 16
_PASSWORD = 6


def written_out(text: str) -> re.Match[str] | None:
    """The first credential that its form gives away: a provider's token, a private key, a URL's password."""
    for found in _ISSUED.finditer(text):
        body, password = found["body"], found["password"]
        if (not body or _is_random(body, _TOKEN)) and (not password or _is_random(password, _PASSWORD)):
            return found
    return None


def is_credential(name: str, value: str) -> bool:
    """Beyond doubt: not a placeholder such as `not-needed`, nor the name of a file or of another secret."""
    if written_out(value):
        return True
    by_its_name = looks_like_credential(name, value) and not looks_like_credential("", value)
    length = _PASSWORD if "PASS" in name.upper().rpartition("_")[2] else _TOKEN
    return by_its_name and not _FILE.fullmatch(value) and _is_random(value, length)


def _is_random(text: str, length: int) -> bool:
    """Whether it has so many characters in a row that are neither a word nor a number."""
    if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        return len(set(text)) > 4
    runs = re.findall(rf"[^\s_.:/-]{{{length},}}", text)
    word = r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+" if length < _TOKEN else r"(?:[A-Z]?[a-z]{3,}|[A-Z]{3,})?[0-9]*"
    return any(not re.fullmatch(word, run) for run in runs)
