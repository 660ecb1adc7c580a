// Package effect describes what a committed run did, as plain values that a journal can store.
// Effects hold results, never operations: applying one twice is the same as applying it once.
package effect

import "slices"

// Set is everything that one run changed. It is applied whole or not at all, in the order of its fields.
type Set struct {
	Definitions []Definition
	Changes     []Change
	Marks       []Mark
}

// Definition makes, retunes or removes a table, a variable or a graph.
type Definition struct {
	Kind  string // "table", "variable" or "graph"
	Name  string
	Epoch string // may be empty for a graph
	JSON  []byte // the definition with its defaults filled in; empty for a removal
}

// Change is the new state of part of one table or variable.
type Change struct {
	Epoch string // identifies the table or variable
	// Counters are all its counters as they stand after the change. A variable has only its version.
	Counters []uint64
	Writes   []Write // applied in order
}

// Bytes returns the size of the change's values.
func (c Change) Bytes() (bytes int) {
	for _, w := range c.Writes {
		for _, column := range w.Columns {
			bytes += len(column.Data)
		}
	}
	return bytes
}

// Clone returns the change in memory of its own.
func (c Change) Clone() Change {
	c.Counters, c.Writes = slices.Clone(c.Counters), slices.Clone(c.Writes)
	for i, w := range c.Writes {
		c.Writes[i] = Write{Slots: slices.Clone(w.Slots), Columns: slices.Clone(w.Columns)}
		for k, column := range w.Columns {
			c.Writes[i].Columns[k].Data = slices.Clone(column.Data)
		}
	}
	return c
}

// The counters of a table. One that the table has no use for is 0.
const (
	OldestID = iota // for a pool, the first id since the last clear
	NextID
	Draws
	NextFrame
	Balance         // of the rate limit, as float64 bits
	LargestPriority // ever set, as float64 bits
	TableCounters   // how many there are
)

// Write stores values in slots. A row's slot is its id modulo the table's capacity, unless the table is a pool.
type Write struct {
	Slots   []int32 // -1 skips a value
	Columns []Column
}

// Column holds one little-endian value for each of a write's slots.
// It is a field, or something that a part of the table stores. docs/reference/formats.md lists them.
type Column struct {
	Name string
	Data []byte
}

// Mark is a small value that is committed with a run, such as a Kafka offset or a writer's
// sequence number. An empty value deletes the key.
type Mark struct {
	Key   string
	Value []byte
}
