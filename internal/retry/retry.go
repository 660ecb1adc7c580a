// Package retry remembers each writer's last applied request, so that a request that is sent again applies once.
package retry

import (
	"container/list"
	"slices"
	"strings"
	"sync"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Cache is safe for concurrent use. Past its limits it forgets the writers, or only the replies, that have been
// idle longest. It takes them from the token that holds most, so that one token cannot push out another's.
type Cache struct {
	mu      sync.Mutex
	left    sync.Cond
	busy    map[Key]bool // writers with an attempt in progress
	byKey   map[Key]*writer
	byToken map[string]*holding

	limit, byteLimit, bytes int
}

// Key names a writer. Each token has writers of its own.
type Key struct{ Token, Writer string }

// AppliedRequest is what is kept of a writer's last request, across restarts too.
type AppliedRequest struct {
	Seq int64
	Target
	// An append's reply is Rows ids from FirstID on, so it needs no copy. For anything else, Rows is NoRows.
	FirstID, Rows int64
	Position      int64 // in the journal, which a repeat waits for as the original did
	Feeds         bool  // whether it may append to streams. This is not stored
	StoresReply   bool  // in the journal, because it holds the only copy of rows from a queue
}

// Target is what a request ran.
type Target struct {
	Route string // such as `append of table "replay"`
	// Epochs are those of the tables and variables that it changes, separated by spaces. It is empty if they are not known.
	Epochs string
}

// remade reports whether any, and whether all, of what an earlier request changed has been deleted since.
func (t Target) remade(earlier Target) (some, all bool) {
	if earlier.Epochs == "" || earlier.Epochs == t.Epochs {
		return false, false
	}
	all = true
	for epoch := range strings.FieldsSeq(earlier.Epochs) {
		kept := strings.Contains(t.Epochs, epoch)
		some, all = some || !kept, all && !kept
	}
	return some, all
}

// noSeq is the Seq of a writer that has had no request applied.
const noSeq = -1

// NoRows is the Rows of a request that was no append.
const NoRows = -1

// holding is one token's writers.
type holding struct {
	idle   list.List // of *writer, longest idle first
	cached list.List // likewise, those with a reply
	bytes  int
}

type writer struct {
	key Key
	AppliedRequest
	reserved     int64 // the highest seq that a request which changed nothing may have had
	fed          int64 // the seq of its last request that appended to streams
	withdrawn    int64 // the highest seq that must not be applied any more. It is not stored
	restored     bool  // it has sent nothing since start-up
	reply        *Reply
	idle, cached *list.Element
}

// newWriter returns a writer that has had no request applied.
func newWriter(key Key) *writer {
	return &writer{key: key, AppliedRequest: AppliedRequest{Seq: noSeq}, reserved: noSeq, withdrawn: noSeq}
}

// New returns a cache of at most so many writers, and so many bytes of replies.
func New(writers, bytes int) *Cache {
	c := &Cache{limit: writers, byteLimit: bytes, busy: map[Key]bool{}, byKey: map[Key]*writer{}, byToken: map[string]*holding{}}
	c.left.L = &c.mu
	return c
}

// Enter waits until no other attempt of the writer is in progress, since a retry may overtake its original.
// Find and Remember come between Enter and Leave.
func (c *Cache) Enter(key Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.busy[key] {
		c.left.Wait()
	}
	c.busy[key] = true
}

// Leave ends an attempt.
func (c *Cache) Leave(key Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.busy, key)
	c.left.Broadcast()
}

// Find reports whether a request repeats its writer's last. If so it returns that one, and its reply unless it
// was an append. It fails with fault.AlreadyApplied if the seq has been used and the reply cannot be given.
// A request is no repeat if all that it changed has been made again since.
func (c *Cache) Find(key Key, seq int64, target Target) (last AppliedRequest, reply *Reply, repeats bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byKey[key]
	if known == nil || seq > known.Seq {
		if known != nil && seq <= known.withdrawn {
			err = fault.Conflict.Errorf("writer %q has withdrawn seq %d", key.Writer, seq)
		}
		return last, nil, false, err
	}
	switch someRemade, allRemade := target.remade(known.Target); {
	case seq < known.Seq:
		err = fault.AlreadyApplied.Errorf("writer %q is past seq %d: its last was %d", key.Writer, seq, known.Seq)
	case target.Route != known.Route:
		err = fault.AlreadyApplied.Errorf("writer %q has used seq %d for the %s", key.Writer, seq, known.Route)
	case allRemade:
	case someRemade:
		err = fault.AlreadyApplied.Errorf("seq %d of writer %q was applied, and some of what it changed has been made again since", seq, key.Writer)
	case known.Rows < 0 && known.reply == nil:
		err = fault.AlreadyApplied.Errorf("seq %d of writer %q was applied, and its reply is no longer kept", seq, key.Writer)
	default:
		return known.AppliedRequest, known.reply, true, nil
	}
	return last, nil, false, err
}

// HasApplied reports whether a writer has reached a seq. It waits for an attempt that is in progress.
func (c *Cache) HasApplied(key Key, seq int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.busy[key] {
		c.left.Wait()
	}
	known := c.byKey[key]
	return known != nil && seq <= known.Seq
}

// Withdraw is like HasApplied, and makes its answer final: Find refuses any attempt with that seq that is still to come.
func (c *Cache) Withdraw(key Key, seq int64) (applied bool) {
	c.Enter(key)
	defer c.Leave(key)
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byKey[key]
	if known == nil {
		known = newWriter(key)
		known.restored = true // like an unknown writer, it may yet show a rewind
		c.add(known)
	}
	known.withdrawn = max(known.withdrawn, seq)
	c.byToken[key.Token].idle.MoveToBack(known.idle)
	return seq <= known.Seq
}

// Remember notes a writer's request. With keep, it copies the outputs too.
func (c *Cache) Remember(key Key, applied AppliedRequest, outputs []tensor.Tensor, keep bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	own, latest := c.holding(key.Token), &writer{key: key, AppliedRequest: applied, withdrawn: noSeq}
	if keep {
		latest.reply = &Reply{}
		if old := c.byKey[key]; old != nil && old.reply != nil {
			latest.reply = old.reply // whose memory is used again
			c.forgetReply(old)
		}
		c.mu.Unlock() // the copy may be large. Enter keeps other attempts away, and Lacks still sees the writer
		latest.reply.set(outputs)
		c.mu.Lock()
		latest.cached = own.cached.PushBack(latest)
		c.bytes, own.bytes = c.bytes+cap(latest.reply.memory), own.bytes+cap(latest.reply.memory)
	}
	if old := c.byKey[key]; old != nil {
		c.forget(old)
		latest.fed, latest.reserved, latest.withdrawn = old.fed, old.reserved, old.withdrawn
	}
	if applied.Feeds {
		latest.fed = applied.Seq
	}
	c.add(latest)
}

func (c *Cache) holding(token string) *holding {
	if c.byToken[token] == nil {
		c.byToken[token] = &holding{}
	}
	return c.byToken[token]
}

// add remembers a writer, and forgets what is then past the limits.
func (c *Cache) add(latest *writer) {
	latest.idle, c.byKey[latest.key] = c.holding(latest.key.Token).idle.PushBack(latest), latest
	for len(c.byKey) > c.limit {
		c.forget(c.oldest(latest, func(h *holding) (*list.List, int) { return &h.idle, h.idle.Len() }))
	}
	for c.bytes > c.byteLimit {
		old := c.oldest(latest, func(h *holding) (*list.List, int) { return &h.cached, h.bytes })
		if old == nil {
			break
		}
		c.forgetReply(old)
	}
}

// oldest returns the longest idle writer of the token that holds most, by the measure of held.
// It returns nil if only spared is left.
func (c *Cache) oldest(spared *writer, held func(*holding) (*list.List, int)) (found *writer) {
	most := -1
	for _, h := range c.byToken {
		if writers, amount := held(h); amount > most && writers.Len() > 0 && writers.Front().Value != spared {
			found, most = writers.Front().Value.(*writer), amount
		}
	}
	return found
}

func (c *Cache) forget(old *writer) {
	c.forgetReply(old)
	c.byToken[old.key.Token].idle.Remove(old.idle)
	delete(c.byKey, old.key)
}

func (c *Cache) forgetReply(old *writer) {
	if old.reply != nil {
		own, size := c.byToken[old.key.Token], cap(old.reply.memory)
		own.cached.Remove(old.cached)
		c.bytes, own.bytes, old.reply = c.bytes-size, own.bytes-size, nil
	}
}

// Reply is a copy of a request's outputs.
type Reply struct {
	tensors []tensor.Tensor
	memory  []byte
}

// Bytes returns the size of what Clone allocates.
func (r *Reply) Bytes() int { return len(r.memory) }

// Clone returns the outputs in memory of their own.
func (r *Reply) Clone() []tensor.Tensor {
	var clone Reply
	clone.set(r.tensors)
	return clone.tensors
}

// set makes the reply a copy of some tensors, in its own memory if that is large enough.
func (r *Reply) set(tensors []tensor.Tensor) {
	aligned := func(data []byte) int { return (len(data) + 7) &^ 7 }
	size := 0
	for _, t := range tensors {
		size += aligned(t.Data)
	}
	if size > len(r.memory) {
		r.memory = elem.Make(size)
	}
	r.tensors = r.tensors[:0]
	free := r.memory
	for _, t := range tensors {
		t.Shape, t.Data = slices.Clone(t.Shape), free[:copy(free, t.Data)]
		r.tensors, free = append(r.tensors, t), free[aligned(t.Data):]
	}
}
