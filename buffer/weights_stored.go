package buffer

import (
	"bytes"
	"context"

	"github.com/replayring/replayring/buffer/internal/copies"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// A version of weights is stored as parts, and then a change with no bytes that commits them. So no record is large, other
// transactions are logged in between, and parts that nothing commits have no effect. A log has only the blocks that differ
// from the version before.

// The counters of weights.
const (
	versionCounter = iota
	stagedCounter  // the bytes in the version's earlier parts
	weightsCounters
)

const (
	// bytesColumn holds a range of a copy, of any length. Its one slot is the block at which it starts.
	bytesColumn = "_bytes"
	blockBytes  = 4096
)

// parts emits the changes that hold one version.
type parts struct {
	of      *Weights
	version int64
	staged  int
	emit    func(effect.Change) error
}

func (p *parts) counters() []uint64 {
	return []uint64{versionCounter: uint64(p.version), stagedCounter: uint64(p.staged)}
}

// add emits the blocks of a part that differ from old, which may be nil. The part starts at offset.
func (p *parts) add(offset int, part, old []byte) error {
	change := effect.Change{Epoch: p.of.Epoch(), Counters: p.counters()}
	differs := func(at int) bool {
		end := min(at+blockBytes, len(part))
		return old == nil || !bytes.Equal(part[at:end], old[at:end])
	}
	for from, to := 0, 0; from < len(part); from = to + blockBytes {
		for to = from; to < len(part) && differs(to); {
			to += blockBytes
		}
		if data := part[from:min(to, len(part))]; len(data) > 0 {
			p.staged += len(data)
			change.Writes = append(change.Writes,
				effect.Write{Slots: []int32{int32((offset + from) / blockBytes)}, Columns: []effect.Column{{Name: bytesColumn, Data: data}}})
		}
	}
	if len(change.Writes) == 0 {
		return nil
	}
	return p.emit(change)
}

// Log emits the parts of a draft, and then calls commit, which is to run the transaction that publishes it.
// Drafts take turns, and a dump waits for its turn too, so neither function may wait for a snapshot.
func (d *Draft) Log(ctx context.Context, emit func(effect.Change) error, commit func() error) error {
	w := d.of
	select {
	case w.logging <- struct{}{}:
		defer func() { <-w.logging }()
	case <-ctx.Done():
		return ctx.Err()
	}
	last, err := w.lockAndPin()
	if err != nil {
		return err
	}
	p := parts{of: w, version: last.version + 1, emit: emit}
	for from := 0; from < w.size && err == nil; from += partBytes {
		to := min(from+partBytes, w.size)
		err = d.hold.Use(func(data []byte) error {
			if last.hold == nil {
				return p.add(from, data[from:to], nil)
			}
			return last.hold.Use(func(old []byte) error { return p.add(from, data[from:to], old[from:to]) })
		})
	}
	if last.Release(); err != nil {
		return w.wrap(err)
	}
	d.logged = p.staged
	return commit()
}

// PinForDump pins the current version for a dump, which publishers then leave alone unless it stalls.
// The caller must keep transactions from changing the weights during the call.
func (w *Weights) PinForDump() (_ *Pinned, err error) {
	pinned := &Pinned{of: w, version: w.current.version}
	if w.current.hold != nil {
		pinned.hold, err = w.current.hold.Share(copies.Steady, nil)
	}
	return pinned, w.wrap(err)
}

func (w *Weights) lockAndPin() (*Pinned, error) {
	w.lock.RLock()
	defer w.lock.RUnlock()
	if err := w.checkOpen(); err != nil {
		return nil, err
	}
	return w.PinForDump()
}

// Renew keeps a version that waits for its turn in a dump from counting as stalled. If it is too late, Dump says so.
func (p *Pinned) Renew() {
	if p.hold != nil {
		_ = p.hold.Use(func([]byte) error { return nil })
	}
}

// Dump emits the changes that give new weights this version. Their memory is valid during each call.
func (p *Pinned) Dump(emit func(effect.Change) error) error {
	if p.hold == nil {
		return nil
	}
	// Emit a copy of each part, since nothing can interrupt emit.
	all, scratch := parts{of: p.of, version: p.version, emit: emit}, make([]byte, min(partBytes, p.of.size))
	for from := 0; from < p.of.size; from += partBytes {
		err := p.hold.Use(func(data []byte) error {
			scratch = scratch[:copy(scratch, data[from:])]
			return nil
		})
		if err != nil {
			return p.of.wrap(err)
		}
		if err := all.add(from, scratch, nil); err != nil {
			return err
		}
	}
	return emit(effect.Change{Epoch: p.of.Epoch(), Counters: all.counters()})
}

// Dump implements Resource. It waits for a draft that is being logged, so that a log which starts before the call
// has every part of the later versions.
func (w *Weights) Dump(work *device.Work, emit func(effect.Change) error) error {
	w.logging <- struct{}{}
	pinned, err := w.lockAndPin()
	if <-w.logging; err != nil || pinned.hold == nil {
		return err
	}
	err = pinned.Dump(emit)
	if pinned.Release(); err != nil {
		return err
	}
	return w.resource.Dump(work, func(timelines effect.Change) error {
		timelines.Counters[versionCounter] = uint64(pinned.version) // a later one would pass for a commit
		return emit(timelines)
	})
}

// staged is the parts of a version that have been replayed, and not yet committed.
type staged struct {
	version int64
	hold    *copies.Hold
	ranges  [][2]int // ascending
	bytes   int
}

// Replay implements Resource. It skips a version that it has already, since a log starts before the dump that it follows.
func (w *Weights) Replay(work *device.Work, change effect.Change) error {
	if len(change.Counters) != weightsCounters || overcounted(change.Counters) {
		return w.wrap(fault.Malformed.Errorf("the counters are %v, want a version and a number of bytes", change.Counters))
	}
	version, before := int64(change.Counters[versionCounter]), int(change.Counters[stagedCounter])
	isPart := len(change.Writes) > 0 && len(change.Writes[0].Columns) > 0 && change.Writes[0].Columns[0].Name == bytesColumn
	if version > w.current.version {
		if before == 0 {
			w.staged = staged{version: version, hold: w.staged.hold}
		}
		continues := version == w.staged.version && before == w.staged.bytes
		switch {
		case isPart && continues:
			return w.wrap(w.stage(change.Writes))
		case isPart: // the rest of a draft that began before the dump, and was given up
		case !continues || before < w.size && (w.current.hold == nil || version != w.current.version+1):
			return w.wrap(fault.Malformed.Errorf("some parts of version %d are missing", version))
		default:
			if err := w.commitStaged(); err != nil {
				return w.wrap(err)
			}
		}
	}
	if isPart {
		return nil
	}
	return w.wrap(w.state.Replay(work, change))
}

// reserveStaged finds the memory for the staged parts. Nobody else uses the pool during a replay.
func (w *Weights) reserveStaged() (err error) {
	if w.staged.hold == nil {
		w.staged.hold, err = w.pool.Take(nil)
	}
	return err
}

func (w *Weights) stage(writes []effect.Write) error {
	if err := w.reserveStaged(); err != nil {
		return err
	}
	s := &w.staged
	return s.hold.Use(func(data []byte) error {
		for _, write := range writes {
			if len(write.Slots) != 1 || len(write.Columns) != 1 || write.Columns[0].Name != bytesColumn {
				return fault.Malformed.Errorf("a part must have only the column %q, with one slot", bytesColumn)
			}
			part, least := write.Columns[0].Data, 0
			if len(s.ranges) > 0 {
				least = s.ranges[len(s.ranges)-1][1]
			}
			from := int(write.Slots[0]) * blockBytes
			if len(part) == 0 || from < least || from+len(part) > w.size {
				return fault.Malformed.Errorf("a part has %d bytes at %d, want some from %d to %d", len(part), from, least, w.size)
			}
			s.ranges, s.bytes = append(s.ranges, [2]int{from, from + len(part)}), s.bytes+copy(data[from:], part)
		}
		return nil
	})
}

// commitStaged makes the staged copy the current one if it is whole, and otherwise lays its parts over the current one.
func (w *Weights) commitStaged() error {
	if err := w.reserveStaged(); err != nil {
		return err
	}
	s := w.staged
	defer s.hold.Release()
	w.staged, w.current.version = staged{}, s.version
	if s.bytes == w.size {
		kept, err := s.hold.Share(copies.Keeping, nil)
		w.current.hold.Release()
		w.current.hold = kept
		return err
	}
	return s.hold.Use(func(parts []byte) error {
		return w.current.hold.Use(func(data []byte) error {
			for _, r := range s.ranges {
				copy(data[r[0]:r[1]], parts[r[0]:])
			}
			return nil
		})
	})
}

// Resume ends a replay, and drops any parts that were not committed.
func (w *Weights) Resume() error {
	w.staged.hold.Release()
	w.staged = staged{}
	return w.state.Untracked(func() error {
		w.timelines.resume(w.current.version + 1)
		return nil
	})
}
