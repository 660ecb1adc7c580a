package buffer

import (
	"cmp"
	"math"
	"slices"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Copier copies tables and variables as they are at one commit, while traffic goes on.
//
// It makes a pass over all their slots, and then passes over those that have changed since, until so few are left
// that it can freeze the resources and take the rest. Each part looks like one of a dump, and they add up to a
// consistent state only with that rest. If a pass does not halve the backlog, the writers are slowed: see pace.
type Copier struct {
	work   *device.Work
	copies []*copying // in the order of locking
	pace   pace

	paced   bool
	lowest  int // the least backlog with which a paced pass has begun
	strikes int // paced passes that came no closer
	thawed  chan struct{}
}

// copying is one resource's share of a Copier.
type copying struct {
	*resource
	backlog *state.Backlog
	pace    *pace
}

// Detail is what a Copier's parts hold.
type Detail bool

// The kinds of detail.
const (
	WithValues Detail = true
	SlotsOnly  Detail = false // for a reader that gets the values from the resource itself
)

// restBytes bounds what is copied while the resources are frozen. Tests lower it.
var restBytes = 2 << 20

// maxStrikes ends a copy whose reader stalls so often that the writers keep ahead of it.
const maxStrikes = 16

// NewCopier starts to note the changes of some resources. Close must follow.
func NewCopier(work *device.Work, resources []Resource, detail Detail) *Copier {
	c := &Copier{work: work, lowest: math.MaxInt}
	for _, r := range resources {
		c.copies = append(c.copies, &copying{resource: r.base(), pace: &c.pace})
	}
	slices.SortFunc(c.copies, func(a, b *copying) int { return cmp.Compare(a.serial, b.serial) })
	for _, one := range c.copies {
		one.lock.Lock()
		if !one.closed {
			one.backlog, one.copies = one.state.NewBacklog(bool(detail)), append(one.copies, one)
		}
		one.lock.Unlock()
	}
	return c
}

// Close lets the writers go, and frees the backlogs. The resources must not be frozen.
func (c *Copier) Close() {
	c.pace.stop()
	c.work.Reset()
	for _, one := range c.copies {
		if one.backlog != nil {
			one.lock.Lock()
			one.backlog.Close()
			one.copies = slices.DeleteFunc(one.copies, func(other *copying) bool { return other == one })
			one.lock.Unlock()
		}
	}
}

func (one *copying) counters() effect.Change {
	return effect.Change{Epoch: one.Epoch(), Counters: one.backlog.Counters()}
}

// CatchUp makes one or more passes, and emits their parts, until the backlog is small enough for Freeze. It holds no lock during emit,
// and a part's memory is valid only until emit returns. After each part it calls pause, unless writers may be waiting for it.
func (c *Copier) CatchUp(emit func(effect.Change) error, pause func(bytes int)) error {
	for before := math.MaxInt; ; {
		backlog, err := c.backlog()
		if err != nil || backlog <= restBytes && before < math.MaxInt {
			return err
		}
		if c.paced = c.paced || backlog > before/2; c.paced {
			if err := c.beginPaced(backlog); err != nil {
				return err
			}
		}
		before = backlog
		for _, one := range c.copies {
			if err := c.pass(one, emit, pause); err != nil {
				return err
			}
		}
	}
}

func (c *Copier) beginPaced(backlog int) error {
	if backlog < c.lowest-c.lowest/4 {
		c.lowest = backlog
	} else if c.strikes++; c.strikes > maxStrikes {
		return fault.Unavailable.Errorf("the copy is read too slowly to catch up with the writers, who are still %d bytes ahead", backlog)
	}
	c.pace.advance(0)
	return nil
}

func (c *Copier) backlog() (bytes int, err error) {
	for _, one := range c.copies {
		if err := one.shared(func() error { bytes += one.backlog.Bytes(); return nil }); err != nil {
			return 0, err
		}
	}
	return bytes, nil
}

func (c *Copier) pass(one *copying, emit func(effect.Change) error, pause func(bytes int)) error {
	for {
		c.work.Reset()
		var part effect.Change
		var bytes int
		err := one.shared(func() (err error) {
			part, bytes, err = one.backlog.Next(c.work)
			return err
		})
		if err := cmp.Or(err, c.work.Wait()); err != nil || bytes == 0 {
			return err
		}
		part.Epoch = one.Epoch()
		if err := emit(part); err != nil {
			return err
		}
		if c.paced {
			c.pace.advance(bytes)
		} else {
			pause(bytes)
		}
	}
}

// Freeze makes the resources' writers wait until Thaw, which must follow whatever it returns. Readers go on.
// It returns the parts that complete the copy, or false if there are too many again, which calls for another CatchUp.
//
// Until Thaw, the caller must keep others from closing or freezing any resource. It may itself lock a frozen
// resource only if there is just one, because a waiting writer of one may hold the lock of another.
func (c *Copier) Freeze() (rest []effect.Change, ok bool, err error) {
	thawed, backlog := make(chan struct{}), 0
	c.thawed = thawed
	for _, one := range c.copies {
		one.lock.Lock()
		one.frozen.Store(&thawed)
		one.lock.Unlock()
		if err := one.checkOpen(); err != nil {
			return nil, false, err
		}
		backlog += one.backlog.Bytes()
	}
	if backlog > 2*restBytes {
		c.paced = true
		return nil, false, nil
	}
	c.work.Reset()
	for _, one := range c.copies {
		rest = append(rest, one.counters())
		for one.backlog.Bytes() > 0 {
			part, bytes, err := one.backlog.Next(c.work)
			if err != nil {
				return nil, false, err
			} else if bytes > 0 {
				part.Epoch = one.Epoch()
				rest = append(rest, part)
			}
		}
	}
	return rest, true, c.work.Wait()
}

// Thaw ends a Freeze.
func (c *Copier) Thaw() {
	for _, one := range c.copies {
		one.frozen.Store(nil)
	}
	close(c.thawed)
}

// awaitThaw is called with the exclusive lock, which it gives up for as long as the resource is frozen.
func (r *resource) awaitThaw() {
	for thawed := r.frozen.Load(); thawed != nil; thawed = r.frozen.Load() {
		r.lock.Unlock()
		<-*thawed
		r.lock.Lock()
	}
}
