package host

import (
	"math/bits"
	"sync"
)

const (
	sharedChunk = 64 << 10  // small allocations are cut from chunks of this size
	maxPooled   = 256 << 20 // a larger chunk goes back to the system at once
)

// chunkPools holds idle chunks by size class. The garbage collector frees those that stay idle.
var chunkPools [4 * 32]sync.Pool

type chunk struct {
	data    []byte
	mapping []byte // set if the chunk is too large to pool
	next    *chunk
}

// arena hands out scratch memory, and releases all of it at once.
type arena struct {
	chunks *chunk
	free   []byte // the rest of the newest shared chunk
}

// alloc returns size bytes, aligned to a cache line if they fill one and otherwise to 16 bytes.
func (a *arena) alloc(size int) ([]byte, error) {
	if size > sharedChunk/2 {
		data, err := a.grow(size)
		if err != nil {
			return nil, err
		}
		return data[:size:size], nil
	}
	if len(a.free) < size+cacheLine {
		data, err := a.grow(sharedChunk)
		if err != nil {
			return nil, err
		}
		a.free = data
	}
	alignment := uintptr(16)
	if size >= cacheLine {
		alignment = cacheLine
	}
	data := aligned(a.free, alignment)
	a.free = data[size:]
	return data[:size:size], nil
}

// grow adds a chunk of at least size bytes, and returns its memory.
func (a *arena) grow(size int) ([]byte, error) {
	c, err := takeChunk(size)
	if err != nil {
		return nil, err
	}
	c.next, a.chunks = a.chunks, c
	return c.data, nil
}

func (a *arena) release() {
	for a.chunks != nil {
		c := a.chunks
		a.chunks, c.next = c.next, nil
		if c.mapping != nil {
			unmap(c.mapping)
			continue
		}
		class, _ := sizeClass(len(c.data))
		chunkPools[class].Put(c)
	}
	a.free = nil
}

// takeChunk returns a pooled or new chunk of at least size bytes, aligned to a cache line.
func takeChunk(size int) (*chunk, error) {
	if size > maxPooled {
		mapping, data, err := mapAligned(size)
		return &chunk{data: data, mapping: mapping}, err
	}
	class, size := sizeClass(size)
	if c, ok := chunkPools[class].Get().(*chunk); ok {
		return c, nil
	}
	return &chunk{data: aligned(make([]byte, size+cacheLine), cacheLine)[:size]}, nil
}

// sizeClass rounds size up to one of four sizes between powers of two, which wastes at most a fifth of a chunk.
func sizeClass(size int) (class, rounded int) {
	shift := bits.Len(uint(size-1)) - 3
	steps := (size - 1) >> shift
	return 4*shift + steps - 4, (steps + 1) << shift
}
