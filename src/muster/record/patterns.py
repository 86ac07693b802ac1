"""The file patterns of `results`: a glob in which `{name}` also matches, and names, part of a path."""

from __future__ import annotations

import glob
import os
import re

_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")
_TOKEN = re.compile(rf"{_FIELD.pattern}|\*\*/|\*\*|\[!?\]?[^\]]*\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}


class FilePattern:
    def __init__(self, text: str) -> None:
        self.text = os.path.normpath(text)
        self._regex = re.compile(_translate(self.text), re.DOTALL)

    def fields(self, path: str) -> dict[str, str] | None:
        """What each `{name}` stands for in `path`, or None when the path does not match."""
        match = self._regex.fullmatch(path)
        return match.groupdict() if match else None

    def find(self, root: str) -> list[str]:
        """The files that match, relative to `root` unless the pattern is absolute."""
        prefix = "" if os.path.isabs(self.text) else os.path.join(root, "")
        found = glob.iglob(glob.escape(prefix) + _FIELD.sub("?*", self.text), recursive=True)
        paths = {path[len(prefix) :] for path in found if os.path.isfile(path)}
        return sorted(filter(self._regex.fullmatch, paths))


def _translate(pattern: str) -> str:
    parts, seen = [], set()
    for token in _TOKEN.finditer(pattern):
        text, name = token[0], token[1]
        if name:
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)")
            seen.add(name)
        elif text in _WILDCARDS:
            parts.append(_WILDCARDS[text])
        elif len(text) > 2:
            parts.append("[^/]")  # a [set], which glob has already checked
        else:
            parts.append(re.escape(text))
    return "".join(parts)
