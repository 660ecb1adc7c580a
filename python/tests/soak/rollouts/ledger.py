"""What a worker was told, written down in a way that outlasts its being killed."""

import collections
import json
import os


class Ledger:
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def write(self, kind, entries):
        os.write(self._file, json.dumps([kind, list(entries)]).encode() + b"\n")


def read_ledgers(folder):
    """Returns every worker's entries by kind. A kill may have cut a last line short."""
    entries = collections.defaultdict(list)
    for path in folder.glob("*.ledger"):
        for line in path.read_bytes().split(b"\n")[:-1]:
            kind, some = json.loads(line)
            entries[kind] += map(tuple, some)
    return entries
