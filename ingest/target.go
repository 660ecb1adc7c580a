package ingest

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/tensor"
)

// target is where a source's records go. An alter or a restore may replace its program, and the source goes on.
type target struct {
	last     atomic.Pointer[graph.Program] // see program
	release  func()
	episodes bool // it appends to a table with episodes, so gaps matter
	// opened are the epochs of the tables and variables that it wrote when the source started. epochs are those by which
	// the stored offsets know the same things, which differ if a restore has replaced some.
	opened, epochs []string
}

// renaming is the mark that keeps a source's offsets valid through restores, which give its tables new epochs.
type renaming struct {
	From []string `json:"from"`
	To   []string `json:"to"`
}

const renamingKey = "restored"

func openTarget(engine *graph.Engine, source string, config Source) (_ *target, err error) {
	kind, name, verb := graph.Table, config.Table, "append"
	if config.Graph != "" {
		kind, name, verb = graph.Graph, config.Graph, "run"
	}
	t, key := new(target), markPrefix(source)+renamingKey
	vet := func(next *graph.Program) ([]effect.Mark, error) {
		value, _ := json.Marshal(renaming{t.epochs, epochsOf(next)})
		return []effect.Mark{{Key: key, Value: value}}, checkSuccessor(t.program(), next, config.Ignore)
	}
	t.release, err = engine.Use(kind, name, verb, `source "`+source+`"`, func(program *graph.Program) (graph.Vet, error) {
		t.last.Store(program)
		t.opened, t.epochs, t.episodes = epochsOf(program), epochsOf(program), program.Writes().Episodes
		if value := engine.Marks(key)[key]; value != nil {
			var stored renaming
			if err := json.Unmarshal(value, &stored); err != nil {
				return nil, fmt.Errorf("stored offset %q: %w", key, err)
			}
			if shareAny(stored.To, t.opened) {
				t.epochs = stored.From
			}
		}
		return vet, checkIgnored(config.Ignore, program.Required())
	})
	return t, err
}

// program returns the one that is to take the records now.
func (t *target) program() *graph.Program {
	last := t.last.Load()
	latest := last.Latest()
	if latest != last {
		t.last.Store(latest)
	}
	return latest
}

func (t *target) dtypeOf(input string) (tensor.DType, error) { return t.program().Input(input) }

func (t *target) defaultOf(input string) []byte { return t.program().Default(input) }

func (t *target) formOf(input string) tensor.Form { return t.program().Form(input) }

func epochsOf(p *graph.Program) []string { return slices.Sorted(slices.Values(p.Writes().Epochs)) }

func shareAny(some, others []string) bool {
	return slices.ContainsFunc(some, func(epoch string) bool { return slices.Contains(others, epoch) })
}

// checkSuccessor returns an error unless the next program takes every record that the present one does.
func checkSuccessor(present, next *graph.Program, ignore []string) error {
	if present.Writes().Episodes != next.Writes().Episodes {
		return errors.New("episodes cannot be added or taken away while it runs")
	}
	if present.Writes().Groups != next.Writes().Groups {
		return errors.New("groups cannot be added or taken away while it runs")
	}
	for _, name := range next.Required() {
		if !slices.Contains(present.Required(), name) {
			return fmt.Errorf("its records may lack %q, which has no default", name)
		}
	}
	before, after := present.Inputs(), next.Inputs()
	for _, name := range slices.Sorted(maps.Keys(before)) {
		was := before[name]
		switch spec, taken := after[name]; {
		case slices.ContainsFunc(ignore, func(key string) bool { return covers(key, name) }):
		case !taken:
			return fmt.Errorf("its records may hold %q, which would be refused; first list that in the source's ignore", name)
		case spec.DType != was.DType || !slices.Equal(spec.Shape, was.Shape):
			return fmt.Errorf("its records hold %q as %s %v, not %s %v", name, was.DType, was.Shape, spec.DType, spec.Shape)
		case !sameForm(present.Form(name), next.Form(name)):
			return fmt.Errorf("its records hold %q in another form: it would become or cease to be ragged, a string or late", name)
		}
	}
	return nil
}

// sameForm reports whether JSON that suits the first form suits the second.
func sameForm(a, b tensor.Form) bool {
	return a.Axis == b.Axis && a.IsString == b.IsString && (b.Late || !a.Late)
}

// covers reports whether a key of ignore names a tensor, or an object that holds it.
func covers(key, name string) bool { return strings.HasPrefix(name+".", key+".") }

func checkIgnored(keys, required []string) error {
	for _, key := range keys {
		if key == "" {
			return errors.New("ignore has an empty key")
		}
		for _, name := range required {
			if covers(key, name) {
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
	return len(epochs)+len(t.epochs) == 0 || shareAny(epochs, t.epochs)
}
