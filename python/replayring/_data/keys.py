"""Other libraries' nested keys, which may be any text, as the names of fields, and back."""

import re
from collections.abc import Mapping
from typing import Any

_UNFIT = re.compile(r"[^A-Za-z0-9_/-]|-(?=-)")
_ESCAPED = re.compile(r"--([0-9a-f]{1,6})--")


def escape(key: str) -> str:
    """Returns one part of a field's name: "a b.c" is "a--20--b--2e--c"."""
    return _UNFIT.sub(lambda found: f"--{ord(found[0]):x}--", key)


def unescape(part: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), part)


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted names into nested dicts. If there is also a field "a", the name "a.b" stays flat."""
    flat = dict(flat)  # a Batch would also claim to hold "a" where it has only "a.b"
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        head, _, rest = name.partition(".")
        if head in flat:
            nested[name] = value
        else:
            nested.setdefault(head, {})[rest] = value
    return {key: value if key in flat else nest(value) for key, value in nested.items()}
