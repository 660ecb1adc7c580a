version: "2"

linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, gocritic, misspell, nilerr, revive, unconvert, unparam, usetesting]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: _test\.go, linters: [revive], text: dot-imports, source: /kafkatest"} # the vocabulary of the Kafka tests
  settings:
    # Imports run one way. Each rule lists all that its folders may import from this module; see docs/architecture.md.
    depguard:
      rules:
        leaves:
          list-mode: lax
          files: ["**/internal/{effect,elem,fastmath,fault,parallel,peer,random,textfile}/*.go", "**/ingest/internal/kafkatest/*.go", "!$test"]
          deny: &module
            - {pkg: github.com/replayring/replayring, desc: "imports run one way: see docs/architecture.md"}
        tensor:
          list-mode: lax
          files: ["**/tensor/*.go", "**/internal/statuspage/*.go", "!$test"]
          deny: *module
          allow:
            - &elem github.com/replayring/replayring/internal/elem
            - &fault github.com/replayring/replayring/internal/fault
            - &textfile github.com/replayring/replayring/internal/textfile
        definitions:
          list-mode: lax
          files: ["**/internal/{access,inspect,schema}/*.go", "!$test"]
          deny: *module
          allow:
            - *fault
            - &tensor github.com/replayring/replayring/tensor
            - &schema github.com/replayring/replayring/internal/schema
        devices:
          list-mode: lax
          files: ["**/internal/device/*.go", "**/internal/device/host/*.go", "**/internal/sumtree/*.go", "**/gpu/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - &device github.com/replayring/replayring/internal/device$
            - &random github.com/replayring/replayring/internal/random
            - &parallel github.com/replayring/replayring/internal/parallel
        state:
          list-mode: lax
          files: ["**/buffer/internal/{column,state}/*.go", "**/internal/retry/*.go", "!$test"]
          deny: *module
          allow: [*elem, *fault, *tensor, *schema, *device, &effect github.com/replayring/replayring/internal/effect]
        parts-of-a-table: # which do not know each other
          list-mode: lax
          files: ["**/buffer/internal/{consumer,episode,group,late,limiter,rows,sampler,storage}/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - *schema
            - *device
            - *effect
            - *random
            - *parallel
            - github.com/replayring/replayring/internal/fastmath
            - github.com/replayring/replayring/internal/sumtree
            - github.com/replayring/replayring/buffer/internal/column
            - github.com/replayring/replayring/buffer/internal/rows
            - github.com/replayring/replayring/buffer/internal/state
        buffer:
          list-mode: lax
          files: ["**/buffer/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - *schema
            - *device
            - *effect
            - *random
            - &inspect github.com/replayring/replayring/internal/inspect
            - &access github.com/replayring/replayring/internal/access
            - github.com/replayring/replayring/buffer/internal
        graph:
          list-mode: lax
          files: ["**/graph/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - *schema
            - *device
            - *effect
            - *inspect
            - *access
            - &buffer github.com/replayring/replayring/buffer
            - github.com/replayring/replayring/internal/retry
        broker: # which knows nothing of tables or the engine
          list-mode: lax
          files: ["**/ingest/internal/broker/*.go", "!$test"]
          deny: *module
          allow: [*elem, *fault, *textfile]
        around-the-engine:
          list-mode: lax
          files: ["**/ingest/*.go", "**/internal/{session,store}/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - *schema
            - *device
            - *effect
            - *inspect
            - &graph github.com/replayring/replayring/graph
            - *textfile
            - *access
            - github.com/replayring/replayring/ingest/internal/broker
        local:
          list-mode: lax
          files: ["**/internal/local/*.go", "!$test"]
          deny: *module
          allow: [*fault, *tensor, *device, *graph, &session github.com/replayring/replayring/internal/session]
        config:
          list-mode: lax
          files: ["**/internal/config/*.go", "!$test"]
          deny: *module
          allow: [*fault, *textfile, *schema, *access, *device, *graph, github.com/replayring/replayring/ingest]
        api:
          list-mode: lax
          files: ["**/api/*.go", "**/internal/monitor/*.go", "!$test"]
          deny: *module
          allow:
            - *elem
            - *fault
            - *tensor
            - *schema
            - *inspect
            - *access
            - *buffer
            - *graph
            - *session
            - *textfile
            - github.com/replayring/replayring/internal/local
            - github.com/replayring/replayring/internal/monitor
            - github.com/replayring/replayring/internal/statuspage
            - github.com/replayring/replayring/internal/store
        client:
          list-mode: lax
          files: ["**/client/*.go", "!$test"]
          deny: *module
          allow: [*tensor]
        users-of-the-client:
          list-mode: lax
          files: ["**/internal/{load,offline,testing/soak}/*.go", "!$test"]
          deny: *module
          allow: [*elem, *fault, *tensor, *schema, github.com/replayring/replayring/client]
        cuda:
          list-mode: lax
          files: ["$all", "!**/gpu/**"]
          deny:
            - {pkg: gorgonia.org/cu, desc: only gpu/ talks to the driver}

formatters:
  enable: [gofmt, goimports]
