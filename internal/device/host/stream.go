package host

import (
	"sync"

	"github.com/replayring/replayring/internal/device"
)

// streams is shared by all host devices, since scratch memory counts against no device's limit.
var streams = sync.Pool{New: func() any { return new(stream) }}

type stream struct {
	open    bool
	scratch arena
	group   group
	wanted  []pageRange // that readAhead is about to ask for
	failure error       // of a disk device whose file it has used
	tiles   [4]tile
}

func (s *stream) Alloc(size int) (device.Span, error) {
	data, err := s.scratch.alloc(size)
	return device.HostSpan(data), err
}

func (s *stream) Upload(data []byte) (device.Span, error) { return device.HostSpan(data), nil }

func (s *stream) Download(src device.Span) ([]byte, error) { return src.Host, nil }

func (s *stream) Wait() error { return s.failure }

func (s *stream) Close() {
	if !s.open {
		panic("host: a stream is closed twice") // the pool would give it to two goroutines
	}
	s.open, s.failure = false, nil
	s.scratch.release()
	streams.Put(s)
}
