"""A round trip of the batch's size, from http.client to a Go server that does nothing else."""

import http.client
from subprocess import PIPE

from ..data import Columns, require
from ..system import BUILD, child
from ..wire import HTTP
from .base import Side, Ways

ID_BYTES, WEIGHTS_BYTES = 8, 8


class Buffer(Side):
    holds_rows = False
    transport = HTTP

    def fill(self) -> None:
        process = self.cleanup.enter_context(child([str(BUILD / "floor")], stdin=PIPE, stdout=PIPE))
        assert process.stdout
        self.servers = [process.pid]
        self.connection = http.client.HTTPConnection("127.0.0.1", int(process.stdout.readline()))
        self.cleanup.callback(self.connection.close)

    def sample(self, n: int) -> Ways:
        return self._round_trip(b"", n * (self.rows.row_bytes + ID_BYTES + WEIGHTS_BYTES))

    def append(self, batch: Columns) -> Ways:
        body = b"".join(column.tobytes() for column in batch.values())
        return self._round_trip(body, len(batch["reward"]) * ID_BYTES)

    def _round_trip(self, body: bytes, reply_bytes: int) -> Ways:
        connection, path, reply = self.connection, f"/{reply_bytes}", bytearray(reply_bytes)

        def call() -> int:
            connection.request("POST", path, body or None)
            return connection.getresponse().readinto(reply)

        require(call() == reply_bytes and any(reply), "the floor's reply is short or empty")
        return {"http.client, readinto": call}
