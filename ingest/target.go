package ingest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/replayring/replayring/graph"
)

// target is where a source's records go.
type target struct {
	program  *graph.Program
	release  func()
	epochs   []string // of the tables and variables that it writes
	episodes bool     // it appends to a table with episodes, so gaps matter
}

func openTarget(engine *graph.Engine, config Source, user string) (*target, error) {
	kind, name, verb := graph.Table, config.Table, "append"
	if config.Graph != "" {
		kind, name, verb = graph.Graph, config.Graph, "run"
	}
	release, err := engine.Use(kind, name, user)
	if err != nil {
		return nil, err
	}
	program, err := engine.Program(kind, name, verb)
	if err == nil {
		err = checkIgnored(config.Ignore, program.Required())
	}
	if err != nil {
		release()
		return nil, err
	}
	writes := program.Writes()
	return &target{program, release, slices.Sorted(slices.Values(writes.Epochs)), writes.Episodes}, nil
}

func checkIgnored(keys, required []string) error {
	for _, key := range keys {
		if key == "" {
			return errors.New("ignore has an empty key")
		}
		for _, name := range required {
			if strings.HasPrefix(name+".", key+".") {
				return fmt.Errorf("ignore has %q, but every record needs %q", key, name)
			}
		}
	}
	return nil
}

// serverID tells this server from the others of a Kafka group. Epochs are random, and last as long as their rows.
func (t *target) serverID(source string) uint64 {
	if len(t.epochs) == 0 {
		return rand.Uint64()
	}
	return uint64(writerOf([]byte(source + " " + strings.Join(t.epochs, " "))))
}

// continues reports whether the target still writes something that was written under the given epochs.
func (t *target) continues(epochs []string) bool {
	return len(epochs)+len(t.epochs) == 0 ||
		slices.ContainsFunc(epochs, func(epoch string) bool { return slices.Contains(t.epochs, epoch) })
}
