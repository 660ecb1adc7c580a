package store

import (
	"bufio"
	"encoding/binary"
	"io"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

// reader reads the records of one file after another, reusing its memory.
type reader struct {
	source  *bufio.Reader
	left    int64    // unread bytes of the file
	payload []uint64 // not []byte, so that it is aligned for decode
}

func newReader() *reader { return &reader{source: bufio.NewReaderSize(nil, 256<<10)} }

// open moves to the first record of f, which has size bytes.
func (r *reader) open(f file, size int64) {
	r.left = size - headerSize
	r.source.Reset(io.NewSectionReader(f, headerSize, r.left))
}

// next returns a set, valid until the next call, and the size of its record, which must start at position.
func (r *reader) next(position int64) (*effect.Set, int64, error) {
	var head [recordHeaderSize]byte
	if err := r.read(head[:]); err != nil {
		return nil, 0, err
	}
	found, length := int64(binary.LittleEndian.Uint64(head[:])), binary.LittleEndian.Uint64(head[8:])
	switch {
	case binary.LittleEndian.Uint32(head[20:]) != checksum(head[:20]):
		return nil, 0, corruption("a record's header fails its checksum")
	case found != position:
		return nil, 0, wrongPosition{found: found, want: position}
	case length > uint64(r.left):
		return nil, 0, corruptf("a record has %d of its %d bytes", recordHeaderSize+r.left, recordHeaderSize+length)
	}
	if words := int(length+7) / 8; words > len(r.payload) {
		r.payload = make([]uint64, words)
	}
	payload := elem.Bytes(r.payload)[:length]
	if err := r.read(payload); err != nil {
		return nil, 0, err
	}
	if binary.LittleEndian.Uint32(head[16:]) != checksum(payload) {
		return nil, 0, corruption("a record fails its checksum")
	}
	set, ok := decode(payload)
	if !ok {
		return nil, 0, corruption("a record does not hold a set of effects")
	}
	return set, recordHeaderSize + int64(length), nil
}

func (r *reader) read(into []byte) error {
	if int64(len(into)) > r.left {
		return corruption("the file ends inside a record")
	}
	r.left -= int64(len(into))
	_, err := io.ReadFull(r.source, into)
	return err
}

// wrongPosition is the corruption of a record that passes its checksum but does not follow the one before it.
type wrongPosition struct{ found, want int64 }

func (w wrongPosition) Error() string { return w.Unwrap().Error() }

func (w wrongPosition) Unwrap() error {
	return corruptf("the next record is at position %d, want %d", w.found, w.want)
}
