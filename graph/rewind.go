package graph

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/retry"
)

// A rewind is a start-up with less than was acknowledged, as from a backup. The next rows of a stream would then be
// joined to ones that they do not follow. The server learns of a rewind from the writers' sequence numbers, and then
// ends every stream that it restored.

// rewinds is what the engine knows of the streams that it restored.
type rewinds struct {
	state  atomic.Int32
	ending sync.Mutex
}

// The states, in the order in which they can follow each other.
const (
	noStreams      = iota // none were restored, or they have been ended
	streamsGoOn           // nothing shows a rewind so far
	streamsMustEnd        // a rewind has shown, and the gaps are not yet in the journal
)

// Rewound tells the engine that acknowledged changes may be missing. It must follow Resume.
// If the journal refuses the gaps, no stream takes rows until it has accepted them.
func (e *Engine) Rewound() {
	e.rewinds.state.CompareAndSwap(streamsGoOn, streamsMustEnd)
	_ = e.endRestoredStreams() // each append tries again, and reports the error
}

// endRestoredStreams does what a rewind calls for, if one has shown. The caller must hold no table's lock.
func (e *Engine) endRestoredStreams() error {
	if e.rewinds.state.Load() != streamsMustEnd {
		return nil
	}
	e.rewinds.ending.Lock()
	defer e.rewinds.ending.Unlock()
	if e.rewinds.state.Load() != streamsMustEnd {
		return nil
	}
	for _, en := range e.catalog.all() {
		err := en.onLatest(func(en *entry) (err error) {
			if t, isTable := en.resource.(*buffer.Table); isTable && t.HasEpisodes() {
				_, err = e.transact(t, buffer.Write, func(r *run) { r.tx.CutRestored(t) })
			}
			return err
		})
		if err != nil && !errors.Is(err, fault.NotFound) {
			return err
		}
	}
	e.rewinds.state.Store(noStreams)
	e.config.Logger.Warn("acknowledged changes may be missing, as after restoring a backup; the restored streams now end with a gap")
	return nil
}

// mayWrite reports whether the run's token may change anything. Other tokens must not cause gaps or fill the log.
func (r *run) mayWrite() bool { return r.grant.Has(access.Append) || r.grant.Has(access.Change) }

// watchForRewind ends the restored streams if this request or an earlier one has shown a rewind.
func (r *run) watchForRewind(after Acknowledged) error {
	e := r.engine
	if e.rewinds.state.Load() == noStreams {
		return nil
	}
	// A writer that names its own last acknowledged request has explained any skip.
	skips := r.keepsReply && after.Writer != r.writer && r.mayWrite() && e.writers.SkipsAtStart(r.writerKey(), r.seq)
	if skips || after.Writer != "" && r.mayWrite() && e.writers.Lacks(retry.Key{Token: r.grant.Name(), Writer: after.Writer}, after.Seq) {
		e.rewinds.state.CompareAndSwap(streamsGoOn, streamsMustEnd)
	}
	if err := e.endRestoredStreams(); len(r.program.writes.Epochs) > 0 { // reads go on when the disk is full
		return err
	}
	return nil
}

// reserveSeq follows a request that had a writer and was not sequenced. Its client has used up a seq all the same,
// and the journal must know that, or the next start-up would take the skip for a rewind.
//
// A refused request uses no seq. Some clients count one anyway, so it is reserved too, except for a graph,
// which may wait and then change something under that seq.
func (r *run) reserveSeq(refusal error) {
	e := r.engine
	if e.journal == nil || e.catalog.streamTables.Load() == 0 || !r.mayWrite() || e.available() != nil ||
		refusal != nil && r.program.of.kind == Graph || e.rewinds.state.Load() == streamsMustEnd {
		return
	}
	key := r.writerKey()
	e.writers.Enter(key)
	defer e.writers.Leave(key)
	if mark, needed := e.writers.Reservation(key, r.seq); needed {
		e.recording.RLock()
		defer e.recording.RUnlock()
		// The reply waits for no sync, and a full disk does not fail it. Losing the mark costs only a needless gap.
		if _, err := e.record(&effect.Set{Marks: []effect.Mark{mark}}); err == nil {
			_ = e.writers.Replay(mark, notRecorded) // it is well formed
		}
	}
}
