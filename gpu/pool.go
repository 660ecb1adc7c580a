//go:build cuda

package gpu

import (
	"math"
	"slices"
	"sync"
)

const (
	blockSize    = 1 << 20 // a pool's blocks are multiples of this
	maxIdleBytes = 512 << 20
)

// pool keeps blocks for reuse, because the driver's allocator is slow and a free can stall the whole GPU.
type pool struct {
	allocate func(size int) (block, error)
	release  func(block)

	mu        sync.Mutex
	idle      []block // in the order in which they were given back
	idleBytes int
}

// take returns a block of at least size bytes. It reuses an idle one only if that wastes less than half.
func (p *pool) take(size int) (block, error) {
	size = roundUp(min(size, math.MaxInt-blockSize), blockSize)
	p.mu.Lock()
	for i, b := range slices.Backward(p.idle) {
		if size <= b.size && b.size/2 < size {
			p.idle = slices.Delete(p.idle, i, i+1)
			p.idleBytes -= b.size
			p.mu.Unlock()
			return b, nil
		}
	}
	p.mu.Unlock()
	return p.allocate(size)
}

// give takes back blocks that no queued work uses.
func (p *pool) give(blocks []block) {
	p.mu.Lock()
	for _, b := range blocks {
		p.idle = append(p.idle, b)
		p.idleBytes += b.size
	}
	p.mu.Unlock()
	p.trim(maxIdleBytes)
}

// trim frees the longest idle blocks until at most keep bytes are idle, and reports whether it freed any.
func (p *pool) trim(keep int) bool {
	p.mu.Lock()
	n := 0
	for ; p.idleBytes > keep; n++ {
		p.idleBytes -= p.idle[n].size
	}
	surplus := slices.Clone(p.idle[:n])
	p.idle = slices.Delete(p.idle, 0, n)
	p.mu.Unlock()
	for _, b := range surplus {
		p.release(b)
	}
	return n > 0
}

// arena cuts one stream's memory from a pool's blocks, and gives it all back at once.
type arena struct {
	pool    *pool
	blocks  []block
	current block
	used    int // of current
}

// take returns size bytes. The size must be above zero.
func (a *arena) take(size int) (block, error) {
	alignment := 16
	if size >= 1024 {
		alignment = 256 // so that a warp's accesses fill whole cache lines
	}
	start := roundUp(a.used, alignment)
	if size <= a.current.size-start {
		a.used = start + size
		return a.current.slice(start, a.used), nil
	}
	b, err := a.pool.take(size)
	if err != nil {
		return block{}, err
	}
	a.blocks = append(a.blocks, b)
	if b.size-size > a.current.size-a.used { // go on in whichever block has more room left
		a.current, a.used = b, size
	}
	return b.slice(0, size), nil
}

// grow replaces a block with a larger one if it has less than size bytes. The contents are not copied.
// The old block stays allocated until reset, since queued work may still use it.
func (a *arena) grow(b *block, size int) error {
	if size <= b.size {
		return nil
	}
	larger, err := a.take(max(size, 2*b.size))
	if err == nil {
		*b = larger
	}
	return err
}

func (a *arena) reset() {
	a.pool.give(a.blocks)
	*a = arena{pool: a.pool, blocks: a.blocks[:0]}
}

func divideUp(n, by int) int { return (n + by - 1) / by }

func roundUp(n, multiple int) int { return divideUp(n, multiple) * multiple }
