package graph

import (
	"slices"
	"sync"

	"github.com/replayring/replayring/internal/effect"
)

// Vet is asked before an alter or a restore replaces a source's program. An error says why the source could not go on with
// the next one. The marks are committed with the replacement. That may yet fail, so Vet must change nothing.
type Vet func(next *Program) ([]effect.Mark, error)

// source is something outside the engine that keeps running one program.
type source struct {
	kind              Kind
	name, verb, label string
	vet               Vet
}

// Use hands a program to a source, by calling open, and keeps its table or graph from being removed until release is called.
// Refusals name the source by its label.
func (e *Engine) Use(kind Kind, name, verb, label string, open func(*Program) (Vet, error)) (release func(), err error) {
	c := &e.catalog
	c.changing.Lock()
	defer c.changing.Unlock()
	p, err := e.Program(kind, name, verb)
	if err != nil {
		return nil, err
	}
	s, used := &source{kind: kind, name: name, verb: verb, label: label}, p.of.users
	if s.vet, err = open(p); err != nil {
		return nil, err
	}
	used.add(label, 1)
	c.sources = append(c.sources, s)
	return sync.OnceFunc(func() {
		c.changing.Lock()
		defer c.changing.Unlock()
		used.add(label, -1)
		c.sources = slices.DeleteFunc(c.sources, func(other *source) bool { return other == s })
	}), nil
}
