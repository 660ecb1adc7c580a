"""The table of verbs. Retries, sequencing, sharding and a graph's table nodes all follow from it."""

from typing import Literal, NamedTuple

# How a call spreads over a table's shards. `ShardedTable` has a method for each.
Spread = Literal["by stream", "by mass", "any one", "by id", "in order", "by episode", "all", "summed"]

# These stand among a verb's results for names that depend on the table or on the call.
FIELDS = "<every field>"
OLD_VALUES = "<each input but _id>"
FUTURES = "<_future.NAME for each name in future=>"
STEP_MASKS = "<_mask.NAME for each name in steps=>"


class Verb(NamedTuple):
    """What the client knows about one kind of request."""

    name: str  # the last part of its route, and its op in a graph. Empty for the resource's own route
    spread: Spread | None = None  # None if tables lack it
    waits: bool = False  # it may wait for a table. Otherwise a 429 can only mean overload
    changes: bool = False  # it can be in doubt. Unless it is JSON, it carries a writer's name and a seq
    results: tuple[str, ...] = ()  # all that its node in a graph can give
    repeats: bool = False  # a training loop repeats it, so its replies are worth slots of shared memory
    method: str = "POST"
    is_json: bool = False  # it takes and gives a JSON document, and not tensors
    streams: bool = False  # its body or its reply is a file of any size, and its result is `Streamed`
    is_large: bool = False  # that file is worth a session with a ring of shared memory
    once: bool = False  # a repeat would apply it again, so it is not retried while it is in doubt


_DRAWN = (FIELDS, "_id", "_probability", "_weight", "_mask", "_discount", FUTURES, STEP_MASKS)

# Rows. A test holds these to the server's routes.
APPEND = Verb("append", "by stream", waits=True, changes=True, results=("_id",))
SAMPLE = Verb("sample", "by mass", waits=True, results=_DRAWN, repeats=True)
DEQUEUE = SAMPLE._replace(spread="any one", changes=True)  # a sample that takes its rows out
NO_DEQUEUE = {"dequeue": False}  # makes a queue refuse a sample, in case one has taken the table's name
UPDATE = Verb("update", "by id", changes=True, results=(OLD_VALUES, "_found"))
GET = Verb("get", "by id", results=(FIELDS, "_priority", "_found", "_discount", STEP_MASKS))
SCAN = Verb("scan", "in order", results=(FIELDS, "_priority", "_stream", "_id"))
EPISODE = SCAN._replace(spread="by episode")  # a scan of one episode, which lies on one shard
REMOVE = Verb("remove", "by id", changes=True, results=("_found",))
CLEAR = Verb("clear", "all", changes=True)

# Consumers and groups.
CONSUME = Verb(
    "consume",
    "any one",
    waits=True,
    changes=True,
    results=(FIELDS, "_id", "_lease", "_mask", "_discount", STEP_MASKS),
    repeats=True,
)
ACK = Verb("ack", "by id", changes=True, results=("_found",))
RENEW = Verb("renew", "by id", results=("_found",))  # a repeat does no harm, so it is never in doubt
RELEASE = Verb("release", "by id", changes=True, results=("_found",))
OPEN = Verb("open", "any one", waits=True, changes=True, results=("_group",))
SEAL = Verb("seal", "by id", changes=True, results=("_found",))
EXPIRE = Verb("expire", "all", changes=True)

MIX = Verb("mix", waits=True, repeats=True)  # of several tables on one server

# Variables and graphs.
READ = Verb("", waits=True, method="GET")
ASSIGN = Verb("assign", changes=True)
PUBLISH = Verb("publish", changes=True, streams=True)
FETCH = Verb("fetch", waits=True, method="GET", streams=True)
RUN = Verb("run", waits=True, changes=True)

# Definitions. The server takes no seq for these, so a DELETE names the epoch that it means.
DESCRIBE = Verb("", "summed", method="GET", is_json=True)
LAYOUT = Verb("layout", method="GET", is_json=True)  # of weights
CREATE = Verb("", changes=True, method="PUT", is_json=True)
TUNE = Verb("", "all", changes=True, method="PATCH", is_json=True)
DELETE = Verb("", "all", changes=True, method="DELETE", is_json=True)
COPY = Verb("copy", changes=True, is_json=True, once=True)  # which also alters

CHECKPOINT = Verb("", is_json=True)
RESTORE = Verb("", changes=True, is_json=True)

REWIND = Verb("rewind", changes=True, is_json=True, once=True)  # of a Kafka source

WITHDRAW = Verb("withdraw", is_json=True)  # a writer's seq, so that no attempt with it is applied later
INVITE = Verb("", is_json=True)  # asks for the socket and the ticket that open a session
