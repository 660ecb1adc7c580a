package graph

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Kind is a kind of named thing. Each kind has names of its own.
type Kind string

// The kinds.
const (
	Table    Kind = "table"
	Variable Kind = "variable"
	Graph    Kind = "graph"
)

// Kinds lists the kinds in an order in which things can be defined: graphs last.
var Kinds = []Kind{Table, Variable, Graph}

type catalog struct {
	// changing is held while anything is defined, tuned, used or removed, which may take long.
	changing sync.Mutex
	// mu guards the maps and the entries' definitions. They are written under both locks.
	mu        sync.RWMutex
	byName    map[Kind]map[string]*entry
	byEpoch   map[string]*entry // tables and variables
	replaying bool              // from the first Replay until StartClocks; guarded by changing alone
	sources   []*source         // guarded by changing alone

	streamTables atomic.Int32 // how many tables have episodes
}

// entry is one named thing.
type entry struct {
	kind        Kind
	name, epoch string
	definition  []byte // with its defaults filled in
	table       *schema.Table
	resource    buffer.Resource // nil for a graph
	alarm       *alarm          // nil unless it is a table
	device      string
	programs    map[string]*Program // by verb
	uses        []*entry            // the tables and variables of a graph
	author      *access.Grant       // of a graph
	users       users
	successor   atomic.Pointer[entry]             // once an alter or a restore has replaced it
	lastMix     atomic.Pointer[weak.Pointer[mix]] // that began with this table
}

func (en *entry) label() string { return string(en.kind) + ` "` + en.name + `"` }

func (en *entry) effect() effect.Definition {
	return effect.Definition{Kind: string(en.kind), Name: en.name, Epoch: en.epoch, JSON: en.definition}
}

func (en *entry) removal() effect.Definition {
	return effect.Definition{Kind: string(en.kind), Name: en.name, Epoch: en.epoch}
}

func (c *catalog) find(kind Kind, name string) (*entry, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if en := c.byName[kind][name]; en != nil {
		return en, nil
	}
	return nil, fault.NotFound.Errorf("there is no %s %.140q", kind, name)
}

func (c *catalog) all() []*entry {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return inOrder(c.byName)
}

// inOrder returns entries in the order of Kinds, and then of their names.
func inOrder(byName map[Kind]map[string]*entry) (entries []*entry) {
	for _, kind := range Kinds {
		entries = append(entries, slices.SortedFunc(maps.Values(byName[kind]), func(a, b *entry) int {
			return cmp.Compare(a.name, b.name)
		})...)
	}
	return entries
}

func (c *catalog) add(en *entry) { c.replace([]*entry{en}) }

func (c *catalog) drop(en *entry) {
	c.mu.Lock()
	c.unlist(en)
	c.mu.Unlock()
	en.close()
}

// list and unlist need both locks.
func (c *catalog) list(en *entry) {
	if c.byName[en.kind][en.name] = en; en.resource != nil {
		c.byEpoch[en.epoch] = en
	}
	c.countStreams(en, 1)
	en.alarm.run(!c.replaying)
	for _, used := range en.uses {
		used.users.add(en.label(), 1)
	}
}

func (c *catalog) unlist(en *entry) {
	if delete(c.byName[en.kind], en.name); en.resource != nil {
		delete(c.byEpoch, en.epoch)
	}
	c.countStreams(en, -1)
	en.alarm.run(false)
	for _, used := range en.uses {
		used.users.add(en.label(), -1)
	}
}

func (c *catalog) countStreams(en *entry, change int32) {
	if en.table != nil && en.table.Episodes != nil {
		c.streamTables.Add(change)
	}
}

func (en *entry) close() {
	if en.resource != nil {
		en.resource.Close()
	}
}

// users counts, by label, the graphs and sources that keep a thing from being removed. It is guarded by catalog.changing.
type users map[string]int

func (u users) add(label string, count int) {
	if u[label] += count; u[label] == 0 {
		delete(u, label)
	}
}

// find is catalog.find on an engine that is still serving.
func (e *Engine) find(kind Kind, name string) (*entry, error) {
	if err := e.available(); err != nil {
		return nil, err
	}
	return e.catalog.find(kind, name)
}

// Names lists the things of one kind, in order.
func (e *Engine) Names(kind Kind) []string {
	e.catalog.mu.RLock()
	defer e.catalog.mu.RUnlock()
	return slices.Sorted(maps.Keys(e.catalog.byName[kind]))
}

// Bytes returns the size of all tables and variables, in memory and on disk together.
func (e *Engine) Bytes() int64 {
	memory, onDisk := e.Reserved()
	return memory + onDisk
}

// Reserved returns the memory and the room on disk that all tables and variables have taken.
func (e *Engine) Reserved() (memory, onDisk int64) {
	e.catalog.mu.RLock()
	defer e.catalog.mu.RUnlock()
	for _, en := range e.catalog.byEpoch {
		memory += int64(en.resource.Bytes() - en.resource.DiskBytes())
		onDisk += int64(en.resource.DiskBytes())
	}
	return memory, onDisk
}

// Program returns an operation on a named thing. See Verbs and Mix.
func (e *Engine) Program(kind Kind, name, verb string) (*Program, error) {
	if kind == Table && verb == Mix {
		return e.findMix(name)
	}
	en, err := e.find(kind, name)
	if err != nil {
		return nil, err
	}
	if p := en.programs[verb]; p != nil {
		return p, nil
	}
	return nil, fault.NotFound.Errorf("a %s has no operation %.40q, only %s", kind, verb, listKeys(en.programs))
}

// change makes a change to the catalog, which returns its place in the journal. It waits for the journal
// after unlocking: the journal may hold it back until a snapshot is done, and a snapshot needs the lock.
func (e *Engine) change(apply func() (position int64, err error)) error {
	position, err := func() (int64, error) {
		e.catalog.changing.Lock()
		defer e.catalog.changing.Unlock()
		return apply()
	}()
	if err != nil {
		return err
	}
	return e.awaitDurable(position)
}

// Remove deletes a thing that nothing uses, and frees its memory.
func (e *Engine) Remove(kind Kind, name string) error {
	return e.change(func() (int64, error) {
		en, err := e.find(kind, name)
		if err != nil {
			return notRecorded, err
		}
		if len(en.users) > 0 {
			return notRecorded, fault.Conflict.Errorf("%s is used by %s", en.label(), listKeys(en.users))
		}
		position, err := e.record(&effect.Set{Definitions: []effect.Definition{en.removal()}})
		if err == nil {
			e.catalog.drop(en)
		}
		return position, err
	})
}

// listKeys spells out a map's keys for an error message.
func listKeys[V any](m map[string]V) string {
	keys := slices.Sorted(maps.Keys(m))
	if len(keys) > 40 {
		keys = append(keys[:40], "...")
	}
	return cmp.Or(strings.Join(keys, ", "), "none")
}
