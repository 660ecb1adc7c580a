//go:build cuda

package gpu

import (
	"sync"
	"sync/atomic"

	"gorgonia.org/cu"
)

// queue is the one CUDA stream on which a card does everything.
//
// Processes share a GPU in time slices, so beside a busy trainer each wait can cost a whole slice, however little was queued.
// With one stream, a request need not wait before it unlocks its tables, and one wait covers all the work that was queued before it.
type queue struct {
	handle cu.Stream
	queued atomic.Uint64 // counts the driver calls that have queued work. A position is a value of it

	mu      sync.Mutex
	done    uint64 // how many of those are known to be done
	waiting bool   // whether a goroutine is in the driver's wait
	waited  sync.Cond
}

func (q *queue) open() error {
	handle, err := cu.MakeStream(cu.NonBlocking)
	if err == nil {
		q.handle = handle
	}
	return err
}

// await blocks until the work up to a position is done, or the card has a fault.
// One goroutine at a time waits in the driver. The others sleep, and need no wait of their own if that one covered their work.
func (c *card) await(position uint64) {
	q := &c.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.waiting && q.done < position {
		q.waited.Wait()
	}
	if q.done >= position {
		return
	}
	covered := q.queued.Load()
	q.waiting = true
	q.mu.Unlock()
	c.cleanUp("running queued work", q.handle.Synchronize)
	q.mu.Lock()
	q.done, q.waiting = covered, false
	q.waited.Broadcast()
}
