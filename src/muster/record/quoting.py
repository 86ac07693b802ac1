"""How bash spells a value, so that a secret is found in that form too."""

from __future__ import annotations

import re


def spellings(secret: bytes) -> set[bytes]:
    """As it is, and as bash quotes it in `set -x`, `export -p` and `printf %q`."""
    if secret.isalnum():
        return {secret}
    escaped = re.sub(rb"[\\']", rb"\\\g<0>", secret).replace(b"\t", rb"\t").replace(b"\n", rb"\n")
    return {
        secret,
        secret.replace(b"'", rb"'\''"),
        re.sub(rb'["$`\\]', rb"\\\g<0>", secret),
        re.sub(rb"""[][ !"$&'()*,;<>?\\^`{|}]""", rb"\\\g<0>", secret),
        escaped,
        re.sub(rb"[^ -~]", lambda byte: b"\\%03o" % ord(byte[0]), escaped),  # in the C locale
    }
