"""The client: finds and creates tables, variables and graphs."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal, overload

from . import _checkpoint
from ._checkpoint import File, Restored
from ._consumers.keeper import keeper_of
from ._data.arrays import as_array, flatten
from ._data.trees import Framework
from ._definition import spell_keys
from ._errors import InvalidError
from ._fields import (
    Field,
    dtype_name,
    field_like,
    fields_json,
    fields_like,
    frames_json,
    mark_fields,
    parse_defaults,
    parse_fields,
    parse_shape,
)
from ._graph.graph import Graph, build_graph
from ._graph.trace import refuse_in_graph
from ._shards.members import list_names
from ._table import Table, open_table
from ._transport.call import Call, open_call, resource_path
from ._transport.dialer import Transport
from ._transport.server import Server
from ._transport.verbs import DESCRIBE, REWIND
from ._variable import Variable, describe_variable
from ._weights import Weights


def connect(
    url: str | Sequence[str] = "http://127.0.0.1:7420",
    *,
    token: str | None = None,
    retry: float = 60.0,
    ca_file: str | os.PathLike[str] | None = None,
    transport: Transport = "auto",
) -> "Client":
    """Returns a client of one server, or of several that each hold a shard of every table.

    An address is http://HOST:PORT, https://HOST:PORT or unix:PATH. Nothing is sent until the first call.
    A call that cannot reach its server retries for `retry` seconds. `ca_file` holds the certificates to trust
    in place of the system's. Tensors go by shared memory to a server on this machine, by a session over TCP
    to any other, and by plain HTTP behind a proxy; `transport` can insist on one of the three.
    """
    urls = [address.strip() for address in ([url] if isinstance(url, str) else url)]
    if not urls or len({address.rstrip("/") for address in urls}) < len(urls):
        raise InvalidError(f"the addresses are {urls}, want one or more, all different")
    token = token and token.strip()
    if token and not (token.isascii() and token.isprintable()):
        raise InvalidError("the token holds a character that is not printable ASCII")
    if not retry >= 0:
        raise InvalidError(f"retry is {retry}, want seconds that are not negative")
    certificates = None if ca_file is None else os.fspath(ca_file)
    if certificates == "":
        raise InvalidError("ca_file is empty: leave it out to trust the system's certificates")
    return Client([Server(address, token, retry, certificates, transport) for address in urls])


class Client:
    """Get one from `connect`. It, and all that it opens, may be shared by threads, forked and pickled."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers

    def __repr__(self) -> str:
        return f"Client({', '.join(server.url for server in self._servers)})"

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases the batches that are held, ends waiting consumes and opens, and closes idle connections.

        A later call opens a new one. Closing one of `shards` only closes its idle connections.
        """
        for server in self._servers:
            keeper_of(server).close()
        self._close_idle()

    def _close_idle(self) -> None:
        for server in self._servers:
            server.close()

    @property
    def shards(self) -> Sequence["Client"]:
        """A client for each server, in the order of their addresses."""
        return tuple(_Shard([server]) for server in self._servers)

    @property
    def transport(self) -> str:
        """Asks how tensors travel now: "shared", "tcp" or "http", or "mixed" where the shards differ."""
        found = {server.transport() for server in self._servers}
        return found.pop() if len(found) == 1 else "mixed"

    def create_table(
        self,
        name: str,
        *,
        capacity: int,
        fields: Mapping[str, Any] | None = None,
        like: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        sampler: str | Mapping[str, Any] | None = None,
        min_size: int | None = None,
        rate_limit: Mapping[str, float] | None = None,
        episodes: Mapping[str, Any] | None = None,
        sequence: Mapping[str, Any] | None = None,
        frames: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        evict: str | None = None,
        ragged: Mapping[str, int | Mapping[str, Any]] | None = None,
        late: str | Sequence[str] = (),
        consumers: Mapping[str, Mapping[str, Any]] | None = None,
        groups: Mapping[str, Any] | None = None,
        device: str | None = None,
    ) -> Table:
        """Creates a table, or opens it if it exists with this definition.

        Give either `fields`, where each is a dtype or (dtype, shape), or `like`, an example of one row.
        `defaults` gives a number for each field that an append may leave out. `late` names fields that are
        set afterwards. `ragged` gives each axis its capacity, or a mapping with "capacity", "max" and the
        "fields" that lie on it. A consumer's `lease` and the `timeout` of `groups` are seconds, a timedelta,
        or a string such as "20m".

        A table that exists keeps its `min_size` and `rate_limit`, so that a restarted actor does not undo
        a `tune`. Giving others issues a warning.
        """
        if (fields is None) == (like is None):
            raise InvalidError("create_table needs either fields= or like=, and not both")
        parsed = parse_fields(fields or {}) if like is None else fields_like(like)
        parsed, axes = mark_fields(parsed, ragged, late, are_examples=like is not None)
        definition = {
            "capacity": capacity,
            "fields": fields_json(parsed, parse_defaults(fields or {}) | flatten(defaults or {})),
            "sampler": {"kind": sampler} if isinstance(sampler, str) else sampler,
            "evict": evict,
            "min_size": min_size,
            "rate_limit": rate_limit,
            "episodes": episodes,
            "sequence": sequence,
            "frames": frames_json(frames, parsed),
            "ragged": axes,
            "consumers": consumers,
            "groups": groups,
            "device": device,
        }
        given = {key: value for key, value in definition.items() if value is not None}
        return open_table(self._servers, name, spell_keys(given, parsed))

    def table(self, name: str) -> Table:
        """Opens a table that exists."""
        return open_table(self._servers, name, None)

    def variable(
        self, name: str, value: Any = None, *, dtype: Any = None, shape: Any = None, device: str | None = None
    ) -> Variable:
        """Opens a variable. Given a `value` or a `dtype`, creates it first if it is absent.

        The dtype and the shape default to those of `value`, and the value to zeros.
        """
        server, path = self._only_server("variables"), resource_path("variables", name)
        if value is None and dtype is None:
            if shape is not None or device is not None:
                raise InvalidError(f"variable {name!r} needs a value or a dtype")
            return Variable(server, describe_variable(server, name))
        example = Field("float32") if value is None else field_like("value", value)
        definition: dict[str, Any] = {
            "dtype": example.dtype if dtype is None else dtype_name(dtype),
            "shape": example.shape if shape is None else parse_shape(shape),
        }
        if value is not None:
            definition["value"] = as_array("value", value)
        if device is not None:
            definition["device"] = device
        return Variable(server, server.call(open_call(path, definition)).result)

    def weights(self, name: str, state: Any = None, *, framework: Framework | None = None) -> Weights:
        """Opens weights. Given a `state`, such as a `state_dict`, creates them first if they are absent.

        That state becomes version 0 if they have no value yet, and never overwrites one. `fetch` gives arrays
        of `framework`, which defaults to that of `state`, or else to that of their creator.
        Of several servers, the first holds them.
        """
        return Weights(self._servers[0], name, state, framework)

    @overload
    def graph(self, name: str) -> Graph: ...

    @overload
    def graph(self, name: str, *, inputs: Mapping[str, Any]) -> Callable[[Callable[..., Any]], Graph]: ...

    @overload
    def graph(
        self, name: str, function: Callable[..., Any], *, inputs: Mapping[str, Any] | None = None
    ) -> Graph: ...

    def graph(
        self,
        name: str,
        function: Callable[..., Any] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
    ) -> Graph | Callable[[Callable[..., Any]], Graph]:
        """Traces `function` once, and creates the graph if it is absent.

        `inputs` describes the function's arguments, as `fields` does a table's. With `inputs` and no function
        this is a decorator, and with neither it opens a graph that exists.
        """
        server, path = self._only_server("graphs"), resource_path("graphs", name)
        if function is not None:
            return build_graph(server, name, inputs or {}, function)
        if inputs is not None:
            return partial(build_graph, server, name, inputs)
        return Graph(server, server.call(Call(path, DESCRIBE)).result)

    def checkpoint(self, file: File, *, tables: Any = None, variables: Any = None) -> None:
        """Saves tables and variables as they are at one moment, with the graphs that use only them.

        Each list has names, or what was opened. With neither, it saves everything. Traffic goes on meanwhile.
        A path gets the checkpoint whole, or stays as it was. `file` may also be open for writing bytes.
        """
        refuse_in_graph("checkpoint")
        _checkpoint.save(self._servers, file, tables, variables)

    def restore(
        self, file: File, *, replace: bool = False, check: bool = False, table: str | None = None
    ) -> Restored:
        """Puts back all that a checkpoint holds, or changes nothing. Returns the names.

        Something that exists is a ConflictError unless `replace` is set. With `check` it only finds out
        whether it would succeed. `file` is a path, or is open for reading bytes and can seek.
        `table` gives a new name to the table of a checkpoint that has only one.
        """
        refuse_in_graph("restore")
        return _checkpoint.restore(self._servers, file, replace, check, table)

    def source(self, name: str) -> dict[str, Any]:
        """Returns a Kafka source's state, counts, lag and last error."""
        return dict(self._only_server("sources").call(Call(resource_path("sources", name), DESCRIBE)).result)

    def rewind(
        self,
        name: str,
        *,
        offset: int | Literal["earliest", "latest"] | None = None,
        time: datetime | None = None,
        partitions: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """Has a Kafka source go on from an offset or a time, in some partitions or all. Returns its status.

        The records from there on are applied again, so a request that may have arrived is never retried.
        A `time` with no time zone is local.
        """
        if time is not None and not isinstance(time, datetime):
            raise InvalidError(f"time is {time!r:.80}, want a datetime")
        given = {
            "offset": offset,
            "time": time and time.astimezone(timezone.utc).isoformat(),
            "partitions": None if partitions is None else [operator.index(p) for p in partitions],
        }
        body = {key: value for key, value in given.items() if value is not None}
        call = Call(resource_path("sources", name), REWIND, inputs=body)
        return dict(self._only_server("sources").call(call).result)

    def tables(self) -> list[str]:
        """Returns the tables' names."""
        return list_names(self._servers, "tables")

    def variables(self) -> list[str]:
        """Returns the variables' names."""
        return list_names([self._only_server("variables")], "variables")

    def graphs(self) -> list[str]:
        """Returns the graphs' names."""
        return list_names([self._only_server("graphs")], "graphs")

    def _only_server(self, collection: str) -> Server:
        if len(self._servers) > 1:
            raise InvalidError(f"{collection} belong to one server: pick it with client.shards[i]")
        return self._servers[0]


class _Shard(Client):
    """One server of another client, whose leases and waits are not this one's to end."""

    def close(self) -> None:
        self._close_idle()
