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
	records *io.SectionReader // what source reads
	left    int64             // unread bytes of the file
	head    [recordHeaderSize]byte
	payload []uint64 // not []byte, so that it is aligned for decode
}

func newReader() *reader { return &reader{source: bufio.NewReaderSize(nil, 256<<10)} }

// open moves to the first record of f, which has size bytes.
func (r *reader) open(f file, size int64) {
	r.left = size - headerSize
	r.records = io.NewSectionReader(f, headerSize, r.left)
	r.source.Reset(r.records)
}

// next returns a set, valid until the next call, and the size of its record, which must start at position.
func (r *reader) next(position int64) (*effect.Set, int64, error) {
	length, sum, err := r.readHead(position)
	if err != nil {
		return nil, 0, err
	}
	set, err := r.readPayload(length, sum)
	return set, recordHeaderSize + length, err
}

// nextDefinitions is next for the definitions alone. With maySkip, a record that has none is neither read nor checked.
func (r *reader) nextDefinitions(position int64, maySkip bool) ([]effect.Definition, int64, error) {
	length, sum, err := r.readHead(position)
	if err != nil {
		return nil, 0, err
	}
	count, err := r.source.Peek(1) // a payload starts with the number of its definitions
	if err != nil {
		return nil, 0, err
	}
	if maySkip && count[0] == 0 {
		return nil, recordHeaderSize + length, r.skip(length)
	}
	set, err := r.readPayload(length, sum)
	if err != nil {
		return nil, 0, err
	}
	return set.Definitions, recordHeaderSize + length, nil
}

// readHead returns the length and the checksum of a record's payload.
func (r *reader) readHead(position int64) (int64, uint32, error) {
	head := r.head[:]
	if err := r.read(head); err != nil {
		return 0, 0, err
	}
	found, length := int64(binary.LittleEndian.Uint64(head)), binary.LittleEndian.Uint64(head[8:])
	switch {
	case binary.LittleEndian.Uint32(head[20:]) != checksum(head[:20]):
		return 0, 0, corruption("a record's header fails its checksum")
	case found != position:
		return 0, 0, wrongPosition{found: found, want: position}
	case length > uint64(r.left):
		return 0, 0, corruptf("a record has %d of its %d bytes", recordHeaderSize+r.left, recordHeaderSize+length)
	}
	return int64(length), binary.LittleEndian.Uint32(head[16:]), nil
}

const errNoSet = corruption("a record does not hold a set of effects")

func (r *reader) readPayload(length int64, sum uint32) (*effect.Set, error) {
	payload, err := r.readChecked(length, sum)
	if err != nil {
		return nil, err
	}
	set, ok := decode(payload)
	if !ok {
		return nil, errNoSet
	}
	return set, nil
}

func (r *reader) readChecked(length int64, sum uint32) ([]byte, error) {
	if words := int(length+7) / 8; words > len(r.payload) {
		r.payload = make([]uint64, words)
	}
	payload := elem.Bytes(r.payload)[:length]
	if err := r.read(payload); err != nil {
		return nil, err
	}
	if sum != checksum(payload) {
		return nil, corruption("a record fails its checksum")
	}
	return payload, nil
}

func (r *reader) skip(length int64) (err error) {
	if r.left -= length; length <= int64(r.source.Buffered()) {
		_, err = r.source.Discard(int(length))
		return err
	}
	_, err = r.records.Seek(-r.left, io.SeekEnd)
	r.source.Reset(r.records)
	return err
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
