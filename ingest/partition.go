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

// pass moves the position past an entry.
func (p *progress) pass(e *entry) {
	to := e.After()
	if p.at.Next == unknown || to.Next < p.at.Next {
		p.restarts, p.restartedAt = p.restarts+1, to.Next
	}
	if p.at = to; e.move != nil || to.Next < p.stored.Next {
		p.stored = to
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
