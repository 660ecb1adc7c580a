// Package buffer holds tables and variables. The host decides which rows move, and a device moves them.
//
// It is the state behind package graph, which is the way to use it. All access goes through a [Tx].
// table.go builds a [Table] from the packages under internal, and each [Op] has a file of its own.
package buffer

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Resource is a *Table or a *Variable.
type Resource interface {
	// Epoch identifies this life of the resource.
	Epoch() string
	// Timeline returns the epoch, a dot, and the committed [Timeline] in hexadecimal. It needs no lock.
	Timeline() string
	// Label names the resource in a message.
	Label() string
	// Bytes returns what is reserved for it, on all devices. DiskBytes is the part of that which is on disk.
	Bytes() int
	DiskBytes() int
	// LargestSlot returns the bytes that a dump has for one row, frame or value, which no part can be smaller than.
	LargestSlot() int
	// Close waits for its lock, and frees its memory. Later and waiting transactions fail with fault.NotFound.
	Close()
	// Dump emits its state in parts of bounded size, holding its lock only while it copies one.
	Dump(work *device.Work, emit func(effect.Change) error) error
	// Replay applies a change from a dump or a journal. Nothing else may be using the resource.
	Replay(work *device.Work, change effect.Change) error
	// Check compares the resource with its invariants, slowly. Tests call it, holding its lock.
	Check() error

	base() *resource
	// blocksWriters reports whether appends may wait for draws, which then need an exclusive lock.
	blocksWriters() bool
}

// Home says what a resource is called and where it lives.
type Home struct {
	Name, Epoch  string
	Host, Device device.Device
	Logger       *slog.Logger // may be nil

	// A table with leases or groups needs these two. Now must never go back, nor below 0.
	// Alarm is called, with the table locked, whenever the time at which it needs [Tx.Lapse] may have changed.
	Now   func() time.Duration
	Alarm func(at time.Duration)
}

func (h Home) log() *slog.Logger {
	return cmp.Or(h.Logger, slog.New(slog.DiscardHandler)).With("table", h.Name)
}

// resource is what tables and variables have in common: state, a lock and waiters.
type resource struct {
	home   Home
	label  string // such as `table "replay"`
	serial uint64 // the order of locking
	bytes  int

	lock      sync.RWMutex // guards closed, state, timelines, commits, demand and copies
	closed    bool
	state     *state.Set
	timelines timelines
	commits   uint64 // that have changed it
	demand    demand
	waiting   waiting
	committed func() // unless nil, follows each commit that has changed it
	copies    []*copying
	frozen    atomic.Pointer[chan struct{}] // set while a Copier keeps writers out; closed when it lets them in
}

var serials atomic.Uint64

func (r *resource) init(kind string, home Home, counters int) {
	r.home, r.label, r.serial = home, fmt.Sprintf("%s %q", kind, home.Name), serials.Add(1)
	r.state = state.NewSet(home.Host, home.Device, counters)
	r.timelines.init(r.state, home.Epoch)
}

// reserve takes the memory of all the state that has been declared.
func (r *resource) reserve() (err error) {
	r.bytes, err = r.state.Reserve()
	return r.wrap(err)
}

func (r *resource) base() *resource { return r }

// Epoch implements Resource.
func (r *resource) Epoch() string { return r.home.Epoch }

// Label implements Resource.
func (r *resource) Label() string { return r.label }

// Bytes implements Resource.
func (r *resource) Bytes() int { return r.bytes }

// DiskBytes implements Resource.
func (r *resource) DiskBytes() int { return r.state.DiskBytes() }

// LargestSlot implements Resource.
func (r *resource) LargestSlot() int { return r.state.LargestSlot() }

// Close implements Resource.
func (r *resource) Close() {
	r.lock.Lock()
	r.markClosed()
	r.lock.Unlock()
	r.state.Free() // with no lock, since this may take long and nothing uses a closed resource
}

func (r *resource) markClosed() {
	r.closed = true
	r.waiting.wakeAll()
}

// CloseAfter calls last with the exclusive locks of some resources, even frozen ones. Unless that fails, it closes
// them all before any other transaction gets one.
func CloseAfter(resources []Resource, last func() error) error {
	var locks Locks
	for _, r := range resources {
		locks = locks.With(r, Write)
	}
	for _, c := range locks {
		c.base().lock.Lock()
	}
	err := last()
	for _, c := range locks {
		r := c.base()
		if err == nil {
			r.markClosed()
		}
		r.lock.Unlock()
	}
	if err == nil {
		for _, c := range locks {
			c.Close()
		}
	}
	return err
}

func (r *resource) checkOpen() error {
	if r.closed {
		return fault.NotFound.Errorf("%s has been deleted", r.label)
	}
	return nil
}

// shared calls read under the shared lock, unless the resource is closed.
func (r *resource) shared(read func() error) error {
	r.lock.RLock()
	defer r.lock.RUnlock()
	if err := r.checkOpen(); err != nil {
		return err
	}
	return read()
}

// Dump implements Resource.
func (r *resource) Dump(work *device.Work, emit func(effect.Change) error) error {
	return r.state.Dump(work, r.shared, func(change effect.Change) error {
		change.Epoch = r.Epoch()
		return emit(change)
	})
}

// wrap names the resource in an error, which may be nil.
func (r *resource) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", r.label, err)
}

// largestCount is more than any real counter reaches. Nothing beyond it is replayed, and so nothing beyond it is journaled.
const largestCount = rows.MostCounted

// overcounted looks at the counters that are counts, and not at those that are floats.
func overcounted(counters []uint64) bool {
	return slices.Max(counters[:min(len(counters), effect.Balance)]) > largestCount
}
