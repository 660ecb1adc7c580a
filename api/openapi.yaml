# Served as JSON at /openapi.json. A test holds it against the router and its replies.
openapi: 3.0.3
info:
  title: replayring
  version: "1"
  description: >-
    A replay buffer for reinforcement learning. A data route takes named tensors in its body and parameters in its
    query, and answers with named tensors. A request that fails has changed nothing. A server with no token needs none.
security: [{token: []}, {}]

x-shared:
  - &name {$ref: "#/components/parameters/name"}
  - &epoch {$ref: "#/components/parameters/epoch"}
  - &data
    - *name
    - *epoch
    - &fields {$ref: "#/components/parameters/fields"}
    - &timeout {$ref: "#/components/parameters/timeout"}
    - &writer {$ref: "#/components/parameters/writer"}
    - &seq {$ref: "#/components/parameters/seq"}
    - &keep {$ref: "#/components/parameters/keep"}
    - &after {$ref: "#/components/parameters/after"}
  - &problem {$ref: "#/components/responses/Problem"}
  - &removed {"204": {description: It is gone.}, default: *problem}
  - &takes {$ref: "#/components/requestBodies/Tensors"}
  - &gives {"200": {$ref: "#/components/responses/Tensors"}, default: *problem}
  - &table {$ref: "#/components/responses/Table"}
  - &variable {$ref: "#/components/responses/Variable"}
  - &graph {$ref: "#/components/responses/Graph"}
  - &health {"200": {$ref: "#/components/responses/Health"}, default: *problem}
  - &bodiless {"200": {description: It is so.}, default: {description: It is not.}}
  - &text {type: string}
  - &count {type: integer, format: int64, minimum: 0}
  - &positive {type: integer, format: int64, minimum: 1}
  - &number {type: number}
  - &epochHeader {Replayring-Epoch: {required: true, schema: *text}}

paths:
  /v1/tables:
    get:
      operationId: listTables
      summary: List the tables
      responses:
        "200": {description: In the order of their names., content: {application/json: {schema: {$ref: "#/components/schemas/Tables"}}}}
        default: *problem
  /v1/tables/{name}:
    parameters: [*name]
    put:
      operationId: defineTable
      summary: Make a table (201), or leave an equal one as it is (200)
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/TableDefinition"}}}}
      responses: {"200": *table, "201": *table, default: *problem}
    get: {operationId: describeTable, summary: Describe a table, parameters: [*epoch], responses: {"200": *table, default: *problem}}
    patch:
      operationId: tuneTable
      summary: Set min_size or rate_limit
      parameters: [*epoch]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Tuning"}}}}
      responses: {"200": *table, default: *problem}
    delete: {operationId: removeTable, summary: Remove a table that nothing uses, parameters: [*epoch], responses: *removed}
  /v1/tables/{name}/append:
    parameters: *data
    post:
      operationId: append
      summary: Append rows
      description: >-
        Takes every field that is not late and has no default, and optionally the others, _priority, _stream, _step, _gap and _position. Gives _id.
        _has.FIELD says which rows have a late field, for which JSON may also leave it out of a row or give null.
        In a table with groups it takes _group, and _id is -1 for a row that its group refuses. With no _group, the rows open and fill groups.
        In a table with frames, _frames and _frame_index may stand for the first group's stacked fields: a list of frames,
        and for each row the int32 places of its frames in that list, field by field in the order of their names.
        A later group takes _frames.FIELD and _frame_index.FIELD, where FIELD is the first of its fields by name.
      parameters:
        - {name: since, in: query, description: Continue only rows from this id on that were appended since start-up., schema: *count}
        - {name: offline, in: query, description: The rate limit neither holds these rows nor counts them. It needs the role train or admin., schema: {type: boolean, default: false}}
        - &version {name: version, in: query, description: The version of the groups that it opens. 0 if absent., schema: *count}
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/sample:
    parameters: *data
    post:
      operationId: sample
      summary: Draw rows
      description: Optionally takes what update takes, which is applied first. Gives the fields, _id, _probability and _weight.
      parameters:
        - {name: "n", in: query, required: true, description: How many draws., schema: *count}
        - &seed {name: seed, in: query, description: Any 64-bit integer. Random by default., schema: {type: string, pattern: "^-?[0-9]+$"}}
        - {name: beta, in: query, description: The exponent of the weights., schema: {type: number, minimum: 0, default: 0.4}}
        - {name: normalize, in: query, description: What the weights are relative to., schema: {type: string, enum: [batch, table, none], default: batch}}
        - {name: replace, in: query, description: "false gives distinct rows.", schema: {type: boolean, default: true}}
        - {name: newest, in: query, description: Draw among this many of the newest rows. The table must evict the oldest., schema: {type: integer, minimum: 1}}
        - &n_step {name: n_step, in: query, description: The steps of each transition. Adds _discount., schema: {type: integer, minimum: 1}}
        - &gamma {name: gamma, in: query, description: "The discount, with n_step. 0.99 if absent.", schema: {type: number, minimum: 0, maximum: 1}}
        - &steps {name: steps, in: query, explode: false, description: "Fields to give from the rows around each one, as FIELD:A:B for the offsets from A to B-1, or FIELD:A for one. Adds _mask.FIELD.", schema: {type: array, items: *text}}
        - &pad {name: pad, in: query, description: "What steps gives where there is no row. zeros if absent.", schema: {type: string, enum: [zeros, edge]}}
        - {name: future, in: query, explode: false, description: Fields to give from a later row of the episode., schema: {type: array, items: *text}}
        - {name: dequeue, in: query, description: "false makes a queue refuse the sample, for a client that might drop the reply.", schema: {type: boolean, default: true}}
        - {name: totals, in: query, description: "Adds _ready, _mass and _least.", schema: {type: boolean, default: false}}
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/mix:
    parameters:
      - {name: name, in: path, required: true, description: "Up to 64 tables, separated by commas.", schema: *text}
      - {name: epoch, in: query, description: "The Replayring-Timeline that came with the ids, or some of its items.", schema: *text}
      - *fields
      - *timeout
      - *writer
      - *seq
      - *keep
      - *after
    post:
      operationId: mix
      summary: Draw one batch from several tables
      description: >-
        Takes the parameters of sample but totals: NAME for every table, or NAME.PLACE for one, as in n.0=128, and epoch.NAME as a graph does.
        Gives what sample does, for the fields that the tables share, and _table, each row's place.
        Optionally takes _id, _table, and any of those fields or _priority, which are applied first.
      parameters:
        - {name: "n", in: query, description: How many draws from each table that has no n.PLACE., schema: *count}
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/update:
    parameters: *data
    post:
      operationId: update
      summary: Change rows
      description: Takes _id, and any fields or _priority. Gives their old values, and _found.
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/get:
    parameters: *data
    post:
      operationId: getRows
      summary: Read rows by id
      description: Takes _id. Gives the fields, _priority where it is kept, and _found.
      parameters: [*n_step, *gamma, *steps, *pad]
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/scan:
    parameters: *data
    post:
      operationId: scan
      summary: Read rows in the order of their ids
      parameters:
        - {name: from, in: query, description: The first id. The oldest by default., schema: *count}
        - {name: "n", in: query, description: "The most rows to give. If absent, 1000 or the whole episode.", schema: *count}
        - {name: episode, in: query, description: Give only the episode of the row with this id., schema: {type: integer}}
        - {name: gaps, in: query, description: "Adds _gap and _position, on a table with episodes.", schema: {type: boolean, default: false}}
        - {name: newest, in: query, description: Leave out all but this many of the newest rows., schema: {type: integer, minimum: 1}}
      responses: *gives
  /v1/tables/{name}/remove:
    parameters: *data
    post:
      operationId: remove
      summary: Take rows out by id
      description: Takes _id, or _group to drop whole groups. Gives _found, as it was before the call. A removed row is a gap in its stream.
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/consume:
    parameters: *data
    post:
      operationId: consume
      summary: Get a consumer's next rows, windows or groups
      description: Gives the fields and _id, and _lease if the consumer has a lease.
      parameters:
        - &consumer {name: consumer, in: query, required: true, description: One of the table's consumers., schema: *text}
        - {name: "n", in: query, required: true, description: The most to give., schema: *count}
        - {name: at_least, in: query, description: How many must be available. n if absent., schema: *count}
        - {name: budget, in: query, description: "AXIS:STEPS. Stop before the row or group that would pass this sum, unless it is the first.", schema: *text, example: "tokens:16384"}
        - *seed
        - *n_step
        - *gamma
        - *steps
        - *pad
      responses: *gives
  /v1/tables/{name}/ack:
    parameters: *data
    post:
      operationId: ack
      summary: Finish leased rows
      description: Takes _id, _lease, and any fields or _priority, which are written in the same step. Gives _found. Where that is false, nothing is written.
      parameters: [*consumer]
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/renew:
    parameters: *data
    post:
      operationId: renew
      summary: Start the time of leases again
      description: Takes _id and _lease. Gives _found.
      parameters: [*consumer]
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/release:
    parameters: *data
    post:
      operationId: release
      summary: Give leased rows back
      description: Takes _id and _lease. Gives _found.
      parameters: [*consumer, {name: failed, in: query, description: Count it as a failed attempt., schema: {type: boolean, default: false}}]
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/open:
    parameters: *data
    post:
      operationId: openGroups
      summary: Open groups
      description: Gives _group. It waits while that would pass max_open, and is aborted if the version has expired.
      parameters: [{name: "n", in: query, description: How many., schema: {<<: *count, default: 1}}, *version]
      responses: *gives
  /v1/tables/{name}/seal:
    parameters: *data
    post:
      operationId: seal
      summary: End open groups now, as their timeout would
      description: Takes _group. Gives _found.
      requestBody: *takes
      responses: *gives
  /v1/tables/{name}/expire:
    parameters: *data
    post:
      operationId: expire
      summary: Drop the groups of old versions
      parameters: [{name: below, in: query, required: true, description: "The oldest version to keep. Until clear, no older group can be opened.", schema: *count}]
      responses: *gives
  /v1/tables/{name}/clear:
    parameters: *data
    post: {operationId: clear, summary: Empty a table, responses: *gives}
  /v1/tables/{name}/copy:
    parameters: [*name]
    post:
      operationId: copyTable
      summary: Copy a table (201), or alter it in place (200)
      description: Traffic goes on meanwhile. The reply comes when every row is copied, and describes the new table.
      parameters:
        - *epoch
        - {name: to, in: query, required: true, description: "The copy's name, or the table's own to alter it.", schema: *text}
        - {name: altered, in: query, description: Refuse unless the table has been altered so many times., schema: *count}
      requestBody:
        content:
          application/json:
            schema: {type: object, description: The keys of a TableDefinition that are to differ. null removes one., additionalProperties: true}
      responses: {"200": *table, "201": *table, default: *problem}
  /v1/tables/{name}/statistics:
    parameters: [*name]
    get:
      operationId: tableStatistics
      summary: Rates, histograms and recent episodes
      responses:
        "200":
          description: Looking counts as no draw.
          headers: *epochHeader
          content: {application/json: {schema: {$ref: "#/components/schemas/Statistics"}}}
        default: *problem

  /v1/variables:
    get:
      operationId: listVariables
      summary: List the variables
      responses:
        "200": {description: In the order of their names., content: {application/json: {schema: {$ref: "#/components/schemas/Variables"}}}}
        default: *problem
  /v1/variables/{name}:
    parameters: [*name]
    put:
      operationId: defineVariable
      summary: Make a variable (201), or leave an equal one as it is (200)
      requestBody: {required: true, content: {application/json: {schema: {oneOf: [{$ref: "#/components/schemas/VariableDefinition"}, {$ref: "#/components/schemas/WeightsDefinition"}]}}}}
      responses: {"200": *variable, "201": *variable, default: *problem}
    get:
      operationId: readVariable
      summary: Read value and _version, or only _version of weights
      parameters: [*epoch, *fields, *timeout, {name: after, in: query, description: Wait for a later version., schema: {type: integer, minimum: -1}}]
      responses: *gives
    delete: {operationId: removeVariable, summary: Remove a variable that nothing uses, parameters: [*epoch], responses: *removed}
  /v1/variables/{name}/assign:
    parameters: *data
    post:
      operationId: assign
      summary: Set a variable
      description: Takes value. Gives old, new and _version.
      parameters: [{name: if_version, in: query, description: Abort unless this is the version., schema: *count}]
      requestBody: *takes
      responses: *gives
  /v1/variables/{name}/layout:
    parameters: [*name, *epoch]
    get:
      operationId: layout
      summary: List the tensors of weights
      responses:
        "200": {description: Their definition., headers: *epochHeader, content: {application/json: {schema: {$ref: "#/components/schemas/WeightsDefinition"}}}}
        default: *problem
  /v1/variables/{name}/publish:
    parameters: [*name, *epoch, *writer, *seq, *after, *keep]
    post:
      operationId: publish
      summary: Give weights their next version
      description: Gives _version. The body may be larger than --max-body.
      parameters: [{name: if_version, in: query, description: "Abort unless this is the version, which is -1 before the first.", schema: {type: integer, minimum: -1}}]
      requestBody: {required: true, description: All the tensors., content: &file {application/x-safetensors: {schema: {type: string, format: binary}}}}
      responses: *gives
  /v1/variables/{name}/fetch:
    parameters: [*name, *epoch, *timeout]
    get:
      operationId: fetch
      summary: Read one version of weights
      parameters: [{name: after, in: query, description: Wait for a later version., schema: {type: integer, minimum: -1}}]
      responses:
        "200":
          description: All the tensors. If it ends before its Content-Length, ask again.
          headers: {Replayring-Version: {schema: *count}, Replayring-Epoch: {schema: *text}, Replayring-Timeline: {schema: *text}}
          content: *file
        default: *problem

  /v1/graphs:
    get:
      operationId: listGraphs
      summary: List the graphs
      responses:
        "200": {description: In the order of their names., content: {application/json: {schema: {$ref: "#/components/schemas/Graphs"}}}}
        default: *problem
  /v1/graphs/{name}:
    parameters: [*name]
    put:
      operationId: defineGraph
      summary: Make a graph (201), or leave an equal one as it is (200)
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/GraphDefinition"}}}}
      responses: {"200": *graph, "201": *graph, default: *problem}
    get: {operationId: describeGraph, summary: Describe a graph, parameters: [*epoch], responses: {"200": *graph, default: *problem}}
    delete: {operationId: removeGraph, summary: Remove a graph that no source uses, parameters: [*epoch], responses: *removed}
  /v1/graphs/{name}/run:
    parameters: [*name, *fields, *timeout, *writer, *seq, *after, *keep]
    post:
      operationId: run
      summary: Run a graph as one atomic step
      description: Also takes the parameter epoch.NAME for each table or variable that the graph uses.
      requestBody: *takes
      responses: *gives

  /v1/writers/{name}/withdraw:
    parameters: [*name, {name: seq, in: query, required: true, schema: *count}]
    post:
      operationId: withdraw
      summary: Keep a writer's request from being applied later
      responses:
        "200":
          description: Whether it had been applied.
          content: {application/json: {schema: {type: object, required: [applied], properties: {applied: {type: boolean}}}}}
        default: *problem

  /v1/sources:
    get:
      operationId: listSources
      summary: List the Kafka sources
      responses:
        "200": {description: The status of each., content: {application/json: {schema: {$ref: "#/components/schemas/Sources"}}}}
        default: *problem
  /v1/sources/{name}:
    parameters: [*name]
    get:
      operationId: describeSource
      summary: Describe a Kafka source
      responses:
        "200": {description: Its status., content: {application/json: {schema: {$ref: "#/components/schemas/Source"}}}}
        default: *problem
  /v1/sources/{name}/rewind:
    parameters: [*name]
    post:
      operationId: rewindSource
      summary: Have a Kafka source go on from an offset or a time
      description: The records from there on are applied again, so do not repeat a request that may have been applied.
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/SourceRewind"}}}}
      responses:
        "200": {description: Its status afterwards., content: {application/json: {schema: {$ref: "#/components/schemas/Source"}}}}
        default: *problem
  /v1/server:
    get:
      operationId: describeServer
      summary: See when the server started
      responses:
        "200": {description: Any token may ask., content: {application/json: {schema: {$ref: "#/components/schemas/Server"}}}}
        default: *problem
  /v1/waiters:
    get:
      operationId: listWaiters
      summary: List the requests that are waiting
      responses:
        "200": {description: "The 200 that have waited longest, among those that the token may see.", content: {application/json: {schema: {$ref: "#/components/schemas/Waiters"}}}}
        default: *problem
  /v1/snapshot:
    post:
      operationId: snapshot
      summary: Take a snapshot, and wait for it
      responses:
        "200": {description: It is on disk., content: {application/json: {schema: {$ref: "#/components/schemas/Snapshot"}}}}
        default: *problem
  /v1/checkpoint:
    post:
      operationId: checkpoint
      summary: Save tables and variables at one commit, with the graphs that use only them
      requestBody: {description: With no lists it saves everything., content: {application/json: {schema: {$ref: "#/components/schemas/Selection"}}}}
      responses:
        "200":
          description: The checkpoint. If it fails on the way, the connection is broken.
          content: &checkpoint {application/octet-stream: {schema: {type: string, format: binary}}}
        default: *problem
  /v1/restore:
    post:
      operationId: restore
      summary: Make the things of a checkpoint anew, all or none
      parameters:
        - {name: replace, in: query, description: Replace things that exist., schema: {type: boolean, default: false}}
        - {name: check, in: query, description: "Give the same answer, but change nothing.", schema: {type: boolean, default: false}}
        - {name: table, in: query, description: "Restore a checkpoint of one table under this name, without its graphs.", schema: {type: string}}
      requestBody: {required: true, content: *checkpoint}
      responses:
        "200": {description: What the checkpoint holds., content: {application/json: {schema: {$ref: "#/components/schemas/Restored"}}}}
        default: *problem
  /v1/local:
    post:
      operationId: openSharedMemory
      summary: Get a ticket for shared memory
      responses:
        "200": {description: It opens one session., content: {application/json: {schema: {$ref: "#/components/schemas/Invitation"}}}}
        default: *problem
    get:
      operationId: describeSharedMemory
      summary: See how much shared memory is in use
      responses:
        "200": {description: What clients hold., content: {application/json: {schema: {$ref: "#/components/schemas/SharedMemory"}}}}
        default: *problem

  /v1/session:
    post:
      operationId: openSession
      summary: Turn this connection into a session
      parameters:
        - {name: Upgrade, in: header, required: true, schema: {type: string, enum: [replayring-session]}}
      responses:
        "101": {description: The connection now carries the session protocol.}
        default: *problem

  /healthz:
    get: {operationId: health, summary: See that the process serves, security: [], responses: *health}
    head: {operationId: probeHealth, summary: See that the process serves, security: [], responses: *bodiless}
  /readyz:
    get: {operationId: readiness, summary: See that the other routes work, security: [], responses: *health}
    head: {operationId: probeReadiness, summary: See that the other routes work, security: [], responses: *bodiless}
  /metrics:
    get:
      operationId: metrics
      summary: Prometheus metrics
      responses: {"200": {description: The text format., content: {text/plain: {schema: *text}}}, default: *problem}
  /openapi.json:
    get:
      operationId: openAPI
      summary: This document
      security: []
      responses: {"200": {description: OpenAPI 3.0., content: {application/json: {schema: {type: object}}}}, default: *problem}
  /:
    get:
      operationId: statusPage
      summary: The status page
      security: []
      responses: {"200": {description: It holds no data., content: {text/html: {}}}, default: *problem}
  /static/{name}:
    get:
      operationId: statusPageFile
      summary: A file of the status page
      security: []
      parameters: [{name: name, in: path, required: true, schema: *text}]
      responses: {"200": {description: The file., content: {text/*: {}, image/svg+xml: {}}}, default: *problem}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "Its role is append, read, train or admin, and it may be limited to some tables and variables."}
  parameters:
    name: {name: name, in: path, required: true, schema: {type: string, pattern: "^[A-Za-z0-9_-]+$"}}
    epoch: {name: epoch, in: query, description: "Refuse the request unless this is the epoch. With its timeline, ids that a rewind lost are not found.", schema: *text}
    fields: {name: fields, in: query, explode: false, allowEmptyValue: true, description: Give only these tensors and a table's own., schema: {type: array, items: *text}}
    timeout: {name: timeout, in: query, description: "How long to wait for readiness, up to 5m.", schema: *text, example: 200ms}
    writer: {name: writer, in: query, description: "With seq, makes a retry safe.", schema: *text}
    seq: {name: seq, in: query, description: Counts up with each of the writer's requests., schema: *count}
    keep: {name: keep, in: query, description: "If false, the reply is not kept for a retry.", schema: {type: boolean, default: true}}
    after: {name: after, in: query, description: "WRITER:SEQ of an acknowledged request. If the server lacks it, it ends its restored streams.", schema: *text}
  requestBodies:
    Tensors:
      description: >-
        Columns, or rows as an array of objects. It may be compressed with gzip or zstd.
        In a table's JSON, a row's value of a ragged field is a list, and a string is a string.
        In safetensors and in graphs the rows' values lie end to end, beside _length.AXIS.
      content:
        application/json: {schema: {oneOf: [{type: object}, {type: array, items: {type: object}}]}}
        application/x-safetensors: &binary {schema: {type: string, format: binary}}
  responses:
    Tensors:
      description: >-
        JSON, unless Accept asks for safetensors. A table's rows come with _length.AXIS for their ragged fields and strings,
        _has.FIELD for their late fields, and _group and _version if it has groups.
      headers:
        Replayring-Epoch: {description: Of the table or variable., schema: *text}
        Replayring-Timeline: {description: "EPOCH.TIMELINE, and then .COUNT if the table has been altered. For a graph, NAME=EPOCH.TIMELINE of each table, separated by commas.", schema: *text}
      content:
        application/json: {schema: {type: object, additionalProperties: {$ref: "#/components/schemas/Tensor"}}}
        application/x-safetensors: *binary
    Table:
      description: The definition with its defaults, and the present figures.
      headers: *epochHeader
      content: {application/json: {schema: {$ref: "#/components/schemas/Table"}}}
    Variable: {description: The definition., headers: *epochHeader, content: {application/json: {schema: {$ref: "#/components/schemas/Variable"}}}}
    Graph: {description: The definition and its results., content: {application/json: {schema: {$ref: "#/components/schemas/Graph"}}}}
    Health:
      description: It is so.
      content: {application/json: {schema: {type: object, required: [status], properties: {status: {type: string, enum: [alive, ready]}}}}}
    Problem:
      description: An error. Nothing has changed.
      headers: {Retry-After: {description: With not_ready and unavailable., schema: {type: integer}}}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
  schemas:
    Problem:
      type: object
      required: [title, status, code, detail]
      properties:
        title: *text
        status: {type: integer, enum: [400, 401, 403, 404, 405, 409, 413, 422, 429, 500, 503, 507]}
        code:
          type: string
          enum: [malformed, unauthorized, forbidden, not_found, conflict, aborted, already_applied, too_large, invalid,
                 not_ready, internal, unavailable, out_of_space]
        detail: *text
        applied: {type: boolean, description: Whether any attempt with the request's writer and seq has been applied.}
    Tensor:
      description: One value, or nested arrays of them.
      anyOf:
        - *number
        - {type: boolean}
        - {type: string, description: "A row of a string field. Otherwise NaN, Infinity or -Infinity."}
        - {type: array, items: {$ref: "#/components/schemas/Tensor"}}
    Spec:
      type: object
      required: [dtype]
      properties: &spec
        dtype: {type: string, enum: [bool, uint8, int8, uint16, int16, uint32, int32, uint64, int64, float16, bfloat16, float32, float64]}
        shape: {type: array, description: "In a graph, -1 is a length that may vary.", items: {type: integer, minimum: -1}}
    Field:
      type: object
      required: [dtype]
      properties:
        dtype: {type: string, enum: [bool, uint8, int8, uint16, int16, uint32, int32, uint64, int64, float16, bfloat16, float32, float64, string]}
        shape: {type: array, description: "Of one row or, if the field is ragged, of one step.", items: {type: integer, minimum: 1}}
        ragged: {<<: *text, description: The axis along which its length differs by row.}
        late: {type: boolean, description: "An append may leave it out, for an update or an ack to set."}
        default:
          description: Fills the whole value where an append leaves the field out. It is a string's text, or else a number, NaN, Infinity or -Infinity.
          oneOf: [*number, {type: boolean}, *text]
    AxisDefinition:
      type: object
      properties: &axisDefinition
        capacity: {<<: *positive, description: The steps of all rows together.}
        max: {<<: *positive, description: The steps of one row. By default the capacity.}
    Axis:
      type: object
      required: [capacity, max, used]
      properties: {<<: *axisDefinition, used: {<<: *count, description: "Steps, with those of removed rows that the ring has yet to pass."}}
    ConsumerDefinition:
      type: object
      properties: &consumerDefinition
        needs: {type: array, description: The late fields that a row must have. By default all., items: *text}
        passes: {<<: *positive, default: 1}
        order: {type: string, enum: [oldest, newest, random, priority], default: oldest}
        lease: {<<: *text, description: "With one, a row is finished by ack.", example: 60s}
        attempts: {<<: *positive, description: How many leases in a row may expire or fail. 3 if absent.}
        hold: {type: boolean, description: Whether an append waits rather than overwrite an unfinished row., default: true}
        by: {type: string, enum: [row, group], default: row}
        stride: *positive
    Consumer:
      type: object
      description: "Its figures count rows, windows or groups."
      required: [needs, passes, order, hold, by, available, leased, finished, expired]
      properties:
        <<: *consumerDefinition
        available: *count
        leased: *count
        finished: *count
        expired: *count
        lacks: {<<: *text, description: What keeps others from being available.}
    GroupsDefinition:
      type: object
      required: [size]
      properties: &groupsDefinition
        size: *positive
        min: {<<: *positive, description: The rows that a group needs at its timeout. By default its size.}
        timeout: {<<: *text, example: 20m}
        max_open: {<<: *positive, description: The most live groups.}
    Groups:
      type: object
      required: [size, min, open, sealed, live, dropped, oldest_open]
      properties:
        <<: *groupsDefinition
        open: *count
        sealed: *count
        live: *count
        dropped: *count
        below: {<<: *count, description: The version below which groups have expired.}
        oldest_open: {<<: *number, description: For how many seconds the oldest open group has been open.}
    Tuning:
      type: object
      properties: &tuning
        min_size: *count
        rate_limit: {type: object, nullable: true, required: [samples_per_insert, tolerance], properties: {samples_per_insert: *number, tolerance: *number}}
    TableDefinition:
      type: object
      required: [capacity, fields]
      properties: &tableDefinition
        <<: *tuning
        capacity: {type: integer, minimum: 1, maximum: 2147483647}
        fields: {type: object, additionalProperties: {$ref: "#/components/schemas/Field"}}
        sampler: {type: object, properties: {kind: {type: string, enum: [uniform, prioritized, fifo]}, alpha: *number, epsilon: *number}}
        evict: {description: Which row makes way in a full table. A description leaves the default out., type: string, enum: [oldest, random, reservoir, lowest], default: oldest}
        episodes: {type: object, properties: {reward: *text, terminated: *text, truncated: *text, next: {type: array, items: *text}}}
        sequence: {type: object, required: [length], properties: {length: *count, stride: *count, ends: {type: string, enum: [stop, pad, cross]}}}
        frames:
          description: One group of stacked fields, or a list of groups. Each has a ring of its own.
          oneOf:
            - &frameGroup
              type: object
              required: [fields, stack]
              properties: {fields: {type: array, items: *text}, stack: *count, axis: {type: integer, enum: [0, -1]}, capacity: *count}
            - {type: array, items: *frameGroup}
        ragged: {type: object, description: The axes of ragged fields. A string's need not be declared., additionalProperties: {$ref: "#/components/schemas/AxisDefinition"}}
        consumers: {type: object, additionalProperties: {$ref: "#/components/schemas/ConsumerDefinition"}}
        groups: {$ref: "#/components/schemas/GroupsDefinition"}
        device: {type: string, example: cpu}
    Table:
      type: object
      required: [name, epoch, timeline, capacity, fields, sampler, min_size, device, bytes, size, ready, appended, sampled, waiting, evicted_early, dropped]
      properties:
        <<: *tableDefinition
        name: *text
        epoch: *text
        timeline: *text
        bytes: *count
        disk_bytes: *count
        size: *count
        holes: *count
        altered: *count
        evicted_early: *count
        free_frames: {type: array, items: *count}
        ready: *count
        appended: *count
        sampled: *count
        waiting: *count
        mass: *number
        balance: *number
        ragged: {type: object, additionalProperties: {$ref: "#/components/schemas/Axis"}}
        consumers: {type: object, additionalProperties: {$ref: "#/components/schemas/Consumer"}}
        groups: {$ref: "#/components/schemas/Groups"}
        dropped:
          type: object
          description: "Rows ever dropped, by reason."
          required: [attempts, incomplete, stale, removed]
          properties: {attempts: *count, incomplete: *count, stale: *count, removed: *count}
    Tables: {type: object, required: [tables], properties: {tables: {type: array, items: {$ref: "#/components/schemas/Table"}}}}
    VariableDefinition: {type: object, required: [dtype], properties: {<<: *spec, device: *text, value: {$ref: "#/components/schemas/Tensor"}}}
    WeightsDefinition:
      type: object
      required: [tensors]
      properties:
        tensors: {type: array, items: {type: object, required: [name, dtype], properties: {<<: *spec, name: *text}}}
        metadata: {type: object, description: Goes with every version as its __metadata__., additionalProperties: *text}
    Variable:
      type: object
      required: [name, epoch, timeline, dtype, shape, device]
      properties:
        <<: *spec
        name: *text
        epoch: *text
        timeline: *text
        device: *text
        bytes: *count
        weights:
          type: object
          description: Only for weights, whose dtype and shape are those of one version's bytes.
          required: [tensors, version]
          properties: {tensors: *count, version: {type: integer, format: int64, minimum: -1}}
    Variables: {type: object, required: [variables], properties: {variables: {type: array, items: {$ref: "#/components/schemas/Variable"}}}}
    GraphDefinition:
      type: object
      properties: &graphDefinition
        inputs: &specs {type: object, additionalProperties: {$ref: "#/components/schemas/Spec"}}
        nodes:
          type: array
          items: {type: object, description: Its other keys depend on its op., required: [op], properties: {id: *text, op: *text}, additionalProperties: true}
        outputs: {type: object, description: An operand for each name., additionalProperties: true}
    Graph:
      type: object
      required: [name, epoch, results, ids]
      properties:
        <<: *graphDefinition
        name: *text
        epoch: *text
        results: *specs
        ids:
          type: object
          required: [inputs, outputs]
          properties:
            inputs: {type: object, description: The tables that each input reaches as _id., additionalProperties: {type: array, items: *text}}
            outputs: {type: object, description: The table whose ids each output holds., additionalProperties: *text}
    Graphs: {type: object, required: [graphs], properties: {graphs: {type: array, items: {$ref: "#/components/schemas/Graph"}}}}
    Source:
      type: object
      required: [name, topic, state, rows, refused, records, rejected, duplicates, lost, undelivered, lag, last_error, partitions]
      properties:
        name: *text
        topic: *text
        table: *text
        graph: *text
        group: *text
        state: &state {type: string, enum: [running, starting, paused, rejecting, retrying, failed]}
        rows: *count
        refused: {<<: *count, description: Rows that were not stored because of their group.}
        records: *count
        rejected: *count
        duplicates: *count
        lost: *count
        undelivered: *count
        lag: *count
        last_error: *text
        waiting: {<<: *text, description: Why it is paused.}
        partitions:
          type: array
          items:
            type: object
            required: [partition, state, offset, lag]
            properties: {partition: *count, state: *state, offset: {type: integer, format: int64, minimum: -1}, lag: *count}
    Sources: {type: object, required: [sources], properties: {sources: {type: array, items: {$ref: "#/components/schemas/Source"}}}}
    SourceRewind:
      type: object
      description: Give exactly one of offset and time.
      properties:
        offset: {oneOf: [*count, {type: string, enum: [earliest, latest]}]}
        time: {type: string, format: date-time, description: "Stands for each partition's first record that is not older, or else its end."}
        partitions: {type: array, minItems: 1, items: *count, description: "By default, all that this server reads."}
    Server:
      type: object
      required: [started, uptime, durable]
      properties:
        started: {<<: *number, description: The Unix time at which it began to serve.}
        uptime: {<<: *number, description: The seconds since then.}
        durable: {type: boolean, description: Whether it has a data directory.}
    Waiters:
      type: object
      required: [total, waiters]
      properties:
        total: *count
        waiters:
          type: array
          items:
            type: object
            required: [kind, name, verb, client, writer, seconds, reason]
            properties:
              kind: {type: string, enum: [table, variable, graph]}
              name: *text
              verb: *text
              client: {<<: *text, description: "An address, a local process or a Kafka source."}
              writer: *text
              seconds: {<<: *number, description: "Includes the same client's earlier requests, if each followed a timeout at once."}
              reason: {<<: *text, description: Why it cannot go now.}
    Histogram:
      type: object
      description: counts[i] values are at least edges[i], and below edges[i + 1].
      required: [edges, counts]
      properties: {edges: {type: array, items: *number}, counts: {type: array, items: *count}}
    Statistics:
      type: object
      required: [epoch, rates, age]
      properties:
        epoch: *text
        rates:
          type: array
          description: Rows a second, in periods of two seconds that end at a Unix time.
          items: {type: object, required: [time, appended, sampled], properties: {time: *number, appended: *number, sampled: *number}}
        age: {$ref: "#/components/schemas/Histogram"}
        priority: {$ref: "#/components/schemas/Histogram"}
        whole_episodes: {<<: *count, description: Episodes that ended since the server started and were seen whole.}
        missed_episodes: {<<: *count, description: Episodes that ended since the server started and may have been seen only in part.}
        episodes:
          type: array
          description: The last 500 whole episodes, oldest first.
          items: {type: object, required: [last_id, length, return], properties: {last_id: *count, length: *count, return: {type: number, nullable: true}}}
    Selection:
      type: object
      properties: {tables: &thingNames {type: array, items: *text}, variables: *thingNames}
    Restored:
      type: object
      required: [tables, variables, graphs]
      properties: {tables: *thingNames, variables: *thingNames, graphs: *thingNames}
    Snapshot: {type: object, required: [bytes, seconds], properties: {bytes: *count, seconds: *number}}
    Invitation: {type: object, required: [socket, ticket], properties: {socket: *text, ticket: *text}}
    SharedMemory: {type: object, required: [sessions, slots, bytes, max_bytes], properties: {sessions: *count, slots: *count, bytes: *count, max_bytes: *count}}
