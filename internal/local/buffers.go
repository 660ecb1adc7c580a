package local

import (
	"os"
	"sync"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
)

// buffersPerSession is an average, which keeps 4,096 sessions well within Linux's usual limit of 65,530 mappings.
const buffersPerSession = 4

// sharedBuffer is host or GPU memory that one client maps too. The zero value is no buffer.
type sharedBuffer struct {
	device.Span
	unshare func(device.Span)
}

// buffers is one session's shared buffers. It implements [session.Buffers].
type buffers struct {
	budget  *budget
	socket  *socket
	service session.Service
	mapped  [256]sharedBuffer // by number
}

// Map makes a buffer in host memory, or on a GPU if there is a text. Its descriptor goes to the client with the reply.
func (b *buffers) Map(number uint8, size uint64, text string) (replyText []byte, err error) {
	switch b.unmap(number); {
	case size == 0:
		return nil, nil
	case text != "":
		return b.mapOnGPU(number, size, text)
	}
	return nil, b.add(number, size, os.Getpagesize(), shareHost, unshareHost)
}

// add makes a buffer of whole pages within the budget. The function share returns its memory, and the file by which to map it.
func (b *buffers) add(number uint8, size uint64, page int, share func(bytes int) (device.Span, *os.File, error), unshare func(device.Span)) error {
	bytes, err := b.budget.take(size, int64(page))
	if err != nil {
		return err
	}
	span, file, err := share(int(bytes))
	if err != nil {
		b.budget.give(bytes)
		return err
	}
	b.mapped[number], b.socket.attached = sharedBuffer{span, unshare}, file
	return nil
}

func (b *buffers) Span(number uint8) device.Span { return b.mapped[number].Span }

func (b *buffers) unmap(number uint8) {
	if old := b.mapped[number]; old.Size > 0 {
		b.mapped[number] = sharedBuffer{}
		old.unshare(old.Span)
		b.budget.give(int64(old.Size))
	}
}

func (b *buffers) close() {
	for number := range b.mapped {
		b.unmap(uint8(number))
	}
}

// budget bounds the number and the size of all sessions' shared buffers.
type budget struct {
	maxBytes   int64
	maxBuffers int

	mu      sync.Mutex
	buffers int
	bytes   int64
}

// take counts one buffer, and returns its size rounded up to whole pages.
func (b *budget) take(size uint64, page int64) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if size > uint64((b.maxBytes-b.bytes)/page*page) {
		return 0, fault.OutOfSpace.Errorf("clients share %d bytes and this slot needs %d, rounded up to a multiple of %d; the limit is %d (--max-shared)",
			b.bytes, size, page, b.maxBytes)
	}
	if b.buffers == b.maxBuffers {
		return 0, fault.OutOfSpace.Errorf("the limit of %d shared slots is reached (--max-sessions)", b.maxBuffers)
	}
	bytes := (int64(size) + page - 1) / page * page
	b.buffers, b.bytes = b.buffers+1, b.bytes+bytes
	return bytes, nil
}

func (b *budget) give(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.buffers, b.bytes = b.buffers-1, b.bytes-bytes
}

func (b *budget) held() (buffers int, bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffers, b.bytes
}
