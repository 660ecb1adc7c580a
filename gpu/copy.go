//go:build cuda

package gpu

import (
	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
)

const (
	// A larger upload goes in pieces, so that the bus carries one while the host copies the next.
	uploadPiece = 4 << 20
	maxStaging  = 4 * uploadPiece
)

func (s *stream) Upload(data []byte) (device.Span, error) {
	span, err := s.Alloc(len(data))
	if err != nil {
		return device.Span{}, err
	}
	return span, s.copyIn(span.Address, data)
}

// setDescriptors queues a copy of the next launch's descriptors to s.descriptors, with the parts end to end.
func (s *stream) setDescriptors(parts ...[]byte) error {
	if err := s.scratch.grow(&s.descriptors, totalSize(parts)); err != nil {
		return err
	}
	return s.copyIn(s.descriptors.address, parts...)
}

// copyIn queues a copy of the parts, end to end, to the address. The copy reads pinned memory, never the Go heap.
func (s *stream) copyIn(address uint64, parts ...[]byte) error {
	var part []byte // the rest of the part that is being copied
	for left := totalSize(parts); left > 0; left -= uploadPiece {
		staged, err := s.stage(min(left, uploadPiece), left)
		if err != nil {
			return err
		}
		for room := staged.host; len(room) > 0; {
			if len(part) == 0 {
				part, parts = parts[0], parts[1:]
			}
			n := copy(room, part)
			room, part = room[n:], part[n:]
		}
		err = s.queue("uploading", func(handle cu.Stream) error {
			return cu.MemcpyHtoDAsync(cu.DevicePtr(address), staged.pointer(), int64(staged.size), handle)
		})
		if err != nil {
			return err
		}
		address += uint64(staged.size)
	}
	return nil
}

// stage returns pinned memory for the next size bytes of an upload that has left bytes to go.
// Queued copies read the staging block later, so it is filled from front to back and reused only after a wait.
// It grows until it holds the largest upload twice, or maxStaging. When it is full, stage waits.
func (s *stream) stage(size, left int) (block, error) {
	if wanted := roundUp(min(2*left, maxStaging), blockSize); s.staging.size < wanted {
		if err := s.pinned.grow(&s.staging, wanted); err != nil {
			return block{}, err
		}
		s.staged = 0
	} else if s.staged+size > s.staging.size {
		if err := s.Wait(); err != nil {
			return block{}, err
		}
	}
	staged := s.staging.slice(s.staged, s.staged+size)
	s.staged += roundUp(size, 64)
	return staged, nil
}

func totalSize(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}

func (s *stream) Download(src device.Span) ([]byte, error) {
	if src.Size == 0 {
		return nil, nil
	}
	if err := s.check(src, src.Size); err != nil {
		return nil, err
	}
	b, err := s.pinned.take(src.Size)
	if err != nil {
		return nil, err
	}
	return b.host, s.copyOut(b, src.Address)
}

// copyOut queues a copy from the address into a block of pinned memory, which it fills.
func (s *stream) copyOut(b block, address uint64) error {
	return s.queue("downloading", func(handle cu.Stream) error {
		return cu.MemcpyDtoHAsync(b.pointer(), cu.DevicePtr(address), int64(b.size), handle)
	})
}
