package state

// Derived is a function of other members that is cheaper to recompute than to save, such as a sum tree.
// It is told which of its slots are out of date, and is brought up to date by Refresh, and again after an undo.
// It must not read another Derived.
type Derived struct {
	set     *Set
	update  func(slots []int32)
	rebuild func()

	stale []int32 // since the transaction began
	fresh int     // how many of those are up to date again
	// rebuilt says that the transaction has called rebuild, so an undo must do so too, which sets broken.
	rebuilt, broken bool
}

// NewDerived declares derived state by how to recompute some slots, which may repeat, and how to recompute all.
func NewDerived(s *Set, update func(slots []int32), rebuild func()) *Derived {
	d := &Derived{set: s, update: update, rebuild: rebuild}
	s.derived = append(s.derived, d)
	return d
}

func (d *Derived) isDirty() bool { return len(d.stale) > 0 || d.rebuilt }

// Invalidate marks slots as out of date.
func (d *Derived) Invalidate(slots ...int32) {
	if len(slots) > 0 && (d.isDirty() || d.set.track(d)) {
		d.stale = append(d.stale, slots...)
	}
}

// Refresh brings all derived state up to date. It must come between a change and the next read.
func (s *Set) Refresh() {
	for _, d := range s.derived {
		d.Refresh()
	}
}

// Refresh brings this state alone up to date.
func (d *Derived) Refresh() {
	if d.broken {
		d.rebuild()
	} else if d.fresh < len(d.stale) {
		d.update(d.stale[d.fresh:])
	}
	d.fresh, d.broken = len(d.stale), false
}

// Rebuild recomputes all derived state from nothing.
func (s *Set) Rebuild() {
	for _, d := range s.derived {
		d.rebuilt = d.isDirty() || s.track(d)
		d.rebuild()
	}
}

func (d *Derived) undo()   { d.fresh, d.broken = 0, d.rebuilt }
func (d *Derived) forget() { d.stale, d.fresh, d.rebuilt = emptied(d.stale), 0, false }
