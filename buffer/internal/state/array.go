package state

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Array has a value for each slot of a domain, or several, in host memory. T must hold no pointers.
type Array[T any] struct {
	domain *Domain
	name   string
	width  int // values for each slot
	values []T

	// The slots that the transaction has changed, and what they held. A slot may repeat.
	// The one list serves both the undo and the log, so no change can miss either.
	slots []int32
	old   []T
}

// NewArray declares an array of zeros. It is stored as a column of that name, unless the name is empty.
func NewArray[T any](d *Domain, name string) *Array[T] { return NewWideArray[T](d, name, 1) }

// NewWideArray is NewArray with width values for each slot.
func NewWideArray[T any](d *Domain, name string, width int) *Array[T] {
	a := newArray[T](d, name, width)
	HostMemory(d.set, d.slots*width, func(values []T) { a.values = values })
	d.undoBytes += 3 * (4 + width*elem.Size[T]()) // a slot may be saved twice, and slices grow in steps
	return a
}

// NewLazyArray is NewArray for a small array that most sets never change. It has no Values until its
// first change, and then lies on the Go heap.
func NewLazyArray[T any](d *Domain, name string) *Array[T] { return newArray[T](d, name, 1) }

func newArray[T any](d *Domain, name string, width int) *Array[T] {
	a := &Array[T]{domain: d, name: name, width: width}
	if name != "" {
		d.stored = append(d.stored, storedColumn{name: name, width: width * elem.Size[T](), read: a.read, replay: a.replay})
	}
	return a
}

// Values returns the array for reading.
func (a *Array[T]) Values() []T { return a.values }

// At returns a slot's value.
func (a *Array[T]) At(slot int32) T { return a.values[slot] }

// Set changes a slot's value, in an array with one for each slot.
func (a *Array[T]) Set(slot int32, value T) {
	if n := len(a.slots); n > 0 && a.slots[n-1] != slot || n == 0 && a.begin() {
		a.slots, a.old = append(a.slots, slot), append(a.old, a.values[slot])
	}
	a.values[slot] = value
}

// Edit returns the whole array, in which the caller may change these slots until the transaction ends.
func (a *Array[T]) Edit(slots []int32) []T {
	if len(slots) > 0 && (len(a.slots) > 0 || a.begin()) {
		from, n := len(a.old), len(slots)*a.width
		a.slots, a.old = append(a.slots, slots...), slices.Grow(a.old, n)[:from+n]
		a.gather(slots, a.old[from:])
	}
	return a.values
}

// EditRun is Edit for one or more slots that follow each other, and returns only their values.
func (a *Array[T]) EditRun(slots []int32) []T {
	tracked := len(a.slots) > 0 || a.begin()
	run := a.values[int(slots[0])*a.width:][:len(slots)*a.width]
	if tracked && len(run) == 1 { // a table with frames takes its rows one by one, and this spares it two calls
		a.slots, a.old = append(a.slots, slots[0]), append(a.old, run[0])
	} else if tracked {
		a.slots, a.old = append(a.slots, slots...), append(a.old, run...)
	}
	return run
}

// Put is Set for each of some slots and its value.
func (a *Array[T]) Put(slots []int32, values []T) {
	if len(slots) == 1 { // as in EditRun
		a.Set(slots[0], values[0])
		return
	}
	all, values := a.Edit(slots), values[:len(slots)]
	for i, slot := range slots {
		all[slot] = values[i]
	}
}

func (a *Array[T]) begin() (tracked bool) {
	a.allocate()
	return a.domain.set.track(a)
}

func (a *Array[T]) allocate() {
	if a.values == nil {
		a.values = make([]T, a.domain.slots)
	}
}

func (a *Array[T]) gather(slots []int32, into []T) {
	if values := a.values; a.width == 1 {
		into = into[:len(slots)]
		for i, slot := range slots {
			into[i] = values[slot]
		}
		return
	}
	for i, slot := range slots {
		copy(into[i*a.width:][:a.width], a.values[int(slot)*a.width:])
	}
}

func (a *Array[T]) undo() {
	for i, slot := range slices.Backward(a.slots) {
		copy(a.values[int(slot)*a.width:][:a.width], a.old[i*a.width:])
	}
}

func (a *Array[T]) forget() { a.slots, a.old = emptied(a.slots), emptied(a.old) }

func (a *Array[T]) log(tx *Tx) error {
	if a.name == "" {
		return nil
	}
	data, err := a.read(tx.Work, a.slots)
	a.domain.set.writes.log(a.slots, a.name, data)
	return err
}

func (a *Array[T]) read(work *device.Work, slots []int32) ([]byte, error) {
	values, err := device.Scratch[T](work, len(slots)*a.width)
	if err == nil {
		a.gather(slots, values)
	}
	return elem.Bytes(values), err
}

// replay copies bytes, since data need not be aligned for T.
func (a *Array[T]) replay(_ *device.Work, slots []int32, data []byte) error {
	a.allocate()
	size, values := a.width*elem.Size[T](), elem.Bytes(a.values)
	for i, slot := range slots {
		if slot >= 0 {
			copy(values[int(slot)*size:][:size], data[i*size:])
		}
	}
	return nil
}
