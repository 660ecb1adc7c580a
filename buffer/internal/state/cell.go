package state

// Cell is a single value that is stored as a column with one slot. It reserves no memory, and is left out of a dump
// until it has been set. T must hold no pointers.
type Cell[T any] struct{ array *Array[T] }

// NewCell declares a cell that holds the zero value.
func NewCell[T any](s *Set, name string) *Cell[T] {
	c := &Cell[T]{}
	c.array = NewLazyArray[T](NewDomain(s, 1, func() (first, count int) { return 0, len(c.array.values) }), name)
	return c
}

// Get returns the value as the transaction has left it.
func (c *Cell[T]) Get() (value T) {
	if c.array.values != nil {
		value = c.array.At(0)
	}
	return value
}

// Set changes the value.
func (c *Cell[T]) Set(value T) { c.array.Set(0, value) }
