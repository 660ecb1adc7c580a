"""Other libraries' nested keys, which may be any text, as the names of fields, and back."""

import re
from collections.abc import Collection, Mapping
from typing import Any

_UNFIT = re.compile(r"[^A-Za-z0-9_/-]|-(?=-)")
_ESCAPED = re.compile(r"--([0-9a-f]{1,6})--")
_FIT = re.compile(r"_.*|[A-Za-z][A-Za-z0-9_./-]*")
_LEAD = "key--x"  # goes before a name that does not start with a letter. `escape` never returns it


def field_name(*keys: object, split: bool = True) -> str:
    """Returns the field of a nested key: ("obs", "arm.joint 0") is "obs.arm.joint--20--0".

    A dot in a key nests. Without `split` it is escaped, so that `key_of` can give the keys back.
    """
    parts = [part for key in map(str, keys) for part in (key.split(".") if split else [key])]
    name = ".".join(map(escape, parts))
    return name if re.match("[A-Za-z]", name) else _LEAD + name


def column_name(name: str) -> str:
    """Returns the field of a file's array or column. A field's name, as in an export, stays as it is."""
    return name if _FIT.fullmatch(name) else field_name(name)


def key_of(part: str) -> str:
    """Returns the key that one part of a field's name stands for."""
    return unescape(part.removeprefix(_LEAD))


def stored_name(name: str, fields: Collection[str]) -> str:
    """Returns the field of an existing table that has the same keys, or else the name.

    Tables that were stored by earlier releases may escape a key's dots, or have `_LEAD` before any part.
    """
    if name in fields:
        return name
    return next((field for field in fields if _plain(field) == _plain(name)), name)


def _plain(name: str) -> str:
    return ".".join(map(key_of, name.split(".")))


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
