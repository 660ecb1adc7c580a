package ingest

import (
	"fmt"
	"sync"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// unknown stands for an offset or a count that has not been learned yet.
const unknown = -1

// partition is this server's state for one Kafka partition. It is kept while another server owns the partition.
type partition struct {
	source *source
	id     int32

	// Only the goroutine that feeds uses these.
	touched      bool     // by the current attempt
	pending      progress // as that attempt has made it
	passed       *entry   // the last that it has passed
	rejectedKeys *ledger[int64, gapNumber]

	// That goroutine changes progress and writers under mu, and reads them without it.
	mu sync.Mutex
	progress
	writers writers
	health  health
}

// progress is how far a partition has been fed.
type progress struct {
	at broker.Position
	// stored is where a restart would go on. It stays behind at until a record has been accepted,
	// so that mending a source whose settings rejected everything loses nothing.
	stored   broker.Position
	accepted bool
	gaps     gapNumbers
	rewinds  int64 // on any server of its Kafka group. A position from before a rewind counts for nothing after it

	// The position was last set, other than by going forwards, to restartedAt. restarts counts those times.
	restarts, restartedAt int64
}

// pass moves the pending position past an entry, and leaves its fingerprint to settle.
func (p *partition) pass(e *entry) {
	now, next := &p.pending, e.Offset+1
	if now.at.Next == unknown || next < now.at.Next {
		now.restarts, now.restartedAt = now.restarts+1, next
	}
	if p.passed, now.at.Next = e, next; e.move != nil || next < now.stored.Next {
		now.stored = e.After()
	}
}

// settle completes the pending position. A fingerprint takes a checksum, so only an attempt's last entry gets one.
func (p *partition) settle() {
	if p.pending.at, p.passed = p.passed.After(), nil; p.pending.accepted {
		p.pending.stored = p.pending.at
	}
}

func (p *partition) ledgers() [3]pending {
	return [...]pending{p.writers.all, p.writers.pages, p.rejectedKeys}
}

func (p *partition) position() broker.Position {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.at
}

// moveTo returns an entry that sets the position, as a start, a handoff or a rewind does.
// also runs in the attempt, with the partition locked.
func (p *partition) moveTo(to broker.Position, j broker.Jump, also func(*attempt)) *entry {
	return &entry{Message: new(broker.JumpToPosition(to, j)), partition: p, move: also}
}

// wrap adds the topic and the partition to an error.
func (p *partition) wrap(err error) error {
	return fmt.Errorf("topic %q partition %d: %w", p.source.config.Topic, p.id, err)
}

// nowhere is the position in a partition that has not been read.
var nowhere = broker.Position{Next: unknown, Last: broker.NoFingerprint}
