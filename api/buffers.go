package api

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

const smallestBuffer = 4 << 10

// bufferPool lends aligned memory for request bodies, and bounds how much is out at once.
type bufferPool struct {
	limit    int64
	lent     atomic.Int64
	seats    seats                    // of which waiting requests hold only a part
	decoders chan struct{}            // one for each that is running
	classes  [bits.UintSize]sync.Pool // by the logarithm of the capacity
}

type buffer struct {
	data []byte // any contents when lent
}

// charge counts memory as lent, until refund.
func (p *bufferPool) charge(size int) error {
	if lent := p.lent.Add(int64(size)); lent > p.limit {
		p.refund(size)
		return fault.NotReady.Errorf("the bodies of requests in flight hold %d bytes and this one needs %d; the limit is %d (--max-in-flight)",
			lent-int64(size), size, p.limit)
	}
	return nil
}

func (p *bufferPool) refund(size int) { p.lent.Add(-int64(size)) }

func (p *bufferPool) get(size int) (*buffer, error) {
	if err := p.charge(size); err != nil {
		return nil, err
	}
	class := sizeClass(size)
	b, reused := p.classes[class].Get().(*buffer)
	if !reused {
		b = &buffer{elem.Make(1 << class)}
	}
	b.data = b.data[:size]
	return b, nil
}

func (p *bufferPool) put(b *buffer) {
	if b != nil {
		p.refund(len(b.data))
		p.classes[sizeClass(len(b.data))].Put(b)
	}
}

func sizeClass(size int) int { return bits.Len(uint(max(size, smallestBuffer) - 1)) }
