package store

import (
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
)

// A staged file holds the changes of one transaction that is too large for a record, such as a restore. The record
// that publishes them names the file. Until then the file means nothing, so snapshots ignore it, and giving it up is
// deleting it. From then on it is part of the log: it is synced with that record, and goes when that record does.

// stagedKind is the kind of the definition by which a record names a staged file. It is the record's last.
const stagedKind = "staged"

// stage is a staged file that is being written.
type stage struct {
	file
	store     *Store
	number    int64
	size      int64
	published bool

	flushed int64                 // the size at which the last background sync began
	flushes sync.Mutex            // held during that sync
	failure atomic.Pointer[error] // of such a sync
}

// Stage implements graph.Journal.
func (s *Store) Stage() (graph.Stage, error) {
	logEnd := func() int64 { return s.end() + s.staged.bytes() }
	s.budget.awaitRoom(logEnd)
	if err := errors.Join(s.log.usable(), s.budget.admit(logEnd)); err != nil {
		return nil, err
	}
	st := &stage{store: s, number: 1 + rand.Int64N(math.MaxInt64), size: headerSize}
	s.staged.put(st.name(), stagedFile{position: math.MaxInt64})
	var err error
	if st.file, err = s.dir.Open(st.name(), os.O_WRONLY|os.O_CREATE|os.O_EXCL); err == nil {
		err = st.Write(0, header{dirID: s.log.dirID, segment: st.number}.encode(stagedMagic))
	}
	if err == nil {
		err = s.log.syncDirectory()
	}
	if err != nil {
		st.Discard()
		return nil, stagingFault(err)
	}
	return st, nil
}

func stagingFault(err error) error {
	return diskFault("the new state could not be logged, so nothing was changed", err)
}

func (st *stage) name() string { return stagedName(st.number) }

// Add implements graph.Stage.
func (st *stage) Add(changes []effect.Change) error {
	r := encode(&effect.Set{Changes: changes})
	defer r.release()
	if err := st.Write(st.size, r.at(st.size-headerSize)...); err != nil {
		return stagingFault(err)
	}
	// Syncing as it goes bounds the dirty pages. The disk works on one stretch while the next is written.
	if st.size += r.size; st.size-st.flushed >= st.store.tuning.syncBytes {
		st.flushed = st.size
		st.flushes.Lock()
		go func() {
			defer st.flushes.Unlock()
			if err := st.file.Sync(); err != nil {
				st.failure.Store(&err)
			}
		}()
	}
	return st.err()
}

func (st *stage) err() error {
	if err := st.failure.Load(); err != nil {
		return stagingFault(*err)
	}
	return nil
}

// Publish implements graph.Stage. It waits for no sync: the log's next one covers the file.
func (st *stage) Publish(set *effect.Set) (int64, error) {
	if err := st.err(); err != nil {
		return 0, err
	}
	s, record := st.store, *set
	reference := effect.Definition{Kind: stagedKind, Name: st.name(), JSON: strconv.AppendInt(nil, st.size, 10)}
	record.Definitions = append(slices.Clip(set.Definitions), reference)
	from, to, err := s.log.append(&record, st)
	if err != nil {
		return 0, err
	}
	st.published = true
	s.staged.put(st.name(), stagedFile{from, st.size})
	notify(s.budget.due)
	return to, nil
}

// Sync also reports the failure of a background sync, which a second one would hide.
func (st *stage) Sync() error {
	st.flushes.Lock()
	defer st.flushes.Unlock()
	if err := st.err(); err != nil {
		return err
	}
	return st.file.Sync()
}

// Close waits for a background sync.
func (st *stage) Close() error {
	st.flushes.Lock()
	defer st.flushes.Unlock()
	return st.file.Close()
}

// Discard implements graph.Stage.
func (st *stage) Discard() {
	if st.published {
		return
	}
	if st.file != nil {
		st.Close()
		_ = st.store.dir.Remove(st.name()) // if it stays, the next snapshot or start-up removes it
	}
	st.store.staged.forget(func(name string, _ stagedFile) bool { return name == st.name() })
}

// stagedFiles are the staged files that are needed, by name. Any other is a leftover.
type stagedFiles struct {
	mu    sync.Mutex
	files map[string]stagedFile
}

type stagedFile struct {
	position int64 // of the record that published it, or the largest there is while it is being written
	size     int64 // 0 while it is being written
}

func (all *stagedFiles) put(name string, f stagedFile) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.files == nil {
		all.files = map[string]stagedFile{}
	}
	all.files[name] = f
}

func (all *stagedFiles) forget(match func(name string, f stagedFile) bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.files, match)
}

// isLeftover reports whether a name is that of a staged file which is not needed.
func (all *stagedFiles) isLeftover(name string) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	_, isStaged := stagedNumber(name)
	_, needed := all.files[name]
	return isStaged && !needed
}

// bytes returns the size of the published files.
func (all *stagedFiles) bytes() (total int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, f := range all.files {
		total += f.size
	}
	return total
}
