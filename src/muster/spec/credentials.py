"""Spots a credential under `env`, where it would be stored with the run."""

from __future__ import annotations

import re

_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:API|ACCESS|SECRET|PRIVATE|AUTH)_?KEY)$"
)
_VALUE = re.compile(
    r"""\b(?: hf_[A-Za-z0-9]{20,} | (?:gh[pousr]|github_pat)_\w{20,} | (?:glpat|sk|nvapi|xox[abps])-[\w-]{20,}
            | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35} | eyJ[\w-]{10,}\.eyJ )
        | -----BEGIN[ A-Z]*PRIVATE\ KEY | ://[^/\s:@]+:[^/\s@]+@""",
    re.VERBOSE,
)
_SHORTEST = 6


def looks_like_credential(name: str, value: str) -> bool:
    if _VALUE.search(value):
        return True
    setting = value.startswith(("/", "./", "~", "$", "<")) or value.isdigit() or len(value) < _SHORTEST
    return not setting and _NAME.search(name.upper()) is not None
