package local

import (
	"os"
	"sync"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// slotsPerSession is an average, which keeps 4,096 sessions well within Linux's usual limit of 65,530 mappings.
const slotsPerSession = 4

// slot is memory that one client shares with the server.
type slot struct {
	device.Span
	free func()
}

// budget counts the slots of all sessions.
type budget struct {
	limit    int64
	maxSlots int

	mu    sync.Mutex
	slots int
	bytes int64
}

// newSlot returns a slot of at least size bytes, and the file by which a client maps it.
func (b *budget) newSlot(size uint64) (*slot, *os.File, error) {
	bytes, err := b.take(size, int64(os.Getpagesize()))
	if err != nil {
		return nil, nil, err
	}
	data, file, err := share(int(bytes))
	if err != nil {
		b.give(bytes)
		return nil, nil, fault.OutOfSpace.Errorf("cannot share %d bytes: %w", bytes, err)
	}
	return &slot{device.HostSpan(data), func() {
		unshare(data)
		b.give(bytes)
	}}, file, nil
}

// take counts a slot, in whole pages, and returns its bytes.
func (b *budget) take(size uint64, page int64) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if size > uint64((b.limit-b.bytes)/page*page) {
		return 0, fault.OutOfSpace.Errorf("clients share %d bytes and this slot needs %d, rounded up to a multiple of %d; the limit is %d (--max-shared)",
			b.bytes, size, page, b.limit)
	}
	if b.slots == b.maxSlots {
		return 0, fault.OutOfSpace.Errorf("the limit of %d shared slots is reached (--max-sessions)", b.maxSlots)
	}
	bytes := (int64(size) + page - 1) / page * page
	b.slots, b.bytes = b.slots+1, b.bytes+bytes
	return bytes, nil
}

func (b *budget) give(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.slots, b.bytes = b.slots-1, b.bytes-bytes
}

func (b *budget) held() (slots int, bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.slots, b.bytes
}
