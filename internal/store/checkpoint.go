package store

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// A checkpoint is a header, a record for each set that the engine emits, and an end record. It needs no data directory.

// checkpointEnd is the payload of the end record. No set of effects is encoded so.
const checkpointEnd = "RRINGEND"

// A checkpoint comes from a client, so these bound what one record can make the reader allocate.
const (
	largestRecord = 32 << 20 // besides one row or value of the things that it defines
	mostItems     = 1 << 18
)

// WriteCheckpoint writes what [graph.Engine.Checkpoint] emits. It writes nothing if the request is refused.
func WriteCheckpoint(ctx context.Context, w io.Writer, engine *graph.Engine, grant *access.Grant, only *graph.Selection) error {
	var position int64
	write := func(r *record) error {
		defer r.release()
		if position == 0 {
			if _, err := w.Write(header{}.encode(checkpointMagic)); err != nil {
				return err
			}
		}
		for _, part := range r.at(position) {
			if _, err := w.Write(part); err != nil {
				return err
			}
		}
		position += r.size
		return nil
	}
	if err := engine.Checkpoint(ctx, grant, only, func(set *effect.Set) error { return write(encode(set)) }); err != nil {
		return err
	}
	return write(newRecord(func(r *record) { r.copied = append(r.copied, checkpointEnd...) }))
}

// ReadCheckpoint reads a checkpoint to its end, and leaves a restoration ready for Publish.
// One that is cut short or damaged gives fault.Malformed.
func ReadCheckpoint(source io.Reader, into *graph.Restoration) error {
	r := &checkpointReader{reader: reader{source: bufio.NewReaderSize(source, 64<<10), left: math.MaxInt64}}
	err := r.readAll(into)
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fault.Malformed.Errorf("the checkpoint is cut short after offset %d, so nothing was restored", r.offset)
	case isCorrupt(err):
		return fault.Malformed.Errorf("the checkpoint is damaged at offset %d, so nothing was restored: %w", r.offset, err)
	case err != nil:
		return err
	}
	return into.Finish()
}

type checkpointReader struct {
	reader
	offset int64 // of what is being read
}

func (r *checkpointReader) readAll(into *graph.Restoration) error {
	if err := r.readHeader(); err != nil {
		return err
	}
	for r.offset = headerSize; ; {
		length, sum, err := r.readHead(r.offset - headerSize)
		if err != nil {
			return err
		}
		if limit := int64(largestRecord + into.LargestValue()); length > limit {
			return corruptf("a record has %d bytes, and the limit is %d", length, limit)
		}
		payload, err := r.readChecked(length, sum)
		if err != nil {
			return err
		}
		if string(payload) == checkpointEnd {
			r.offset += recordHeaderSize + length
			return r.readNothing()
		}
		set, ok := decodeWithin(payload, mostItems)
		if !ok {
			return errNoSet
		}
		if err := into.Apply(set); err != nil {
			return err
		}
		r.offset += recordHeaderSize + length
	}
}

func (r *checkpointReader) readHeader() error {
	data := make([]byte, headerSize)
	n, err := io.ReadFull(r.source, data)
	if start := string(data[:min(n, len(checkpointMagic))]); start != checkpointMagic[:len(start)] {
		return fault.Malformed.Errorf("this is not a checkpoint: it starts with %q, want %q", start, checkpointMagic)
	}
	if err == nil {
		_, err = parseHeader(data, checkpointMagic)
	}
	if errors.Is(err, fault.Conflict) { // which a client would take for a name that exists
		return fault.Invalid.Errorf("the checkpoint has the format version %d, and this release reads up to version %d; use a later release",
			binary.LittleEndian.Uint32(data[8:]), formatVersion)
	}
	return err
}

// readNothing follows the end record.
func (r *checkpointReader) readNothing() error {
	switch more, err := r.source.Peek(len(checkpointMagic)); {
	case string(more) == checkpointMagic:
		return fault.Invalid.Errorf("the checkpoint has a part for each of several shards; restore it through a client of all of them")
	case len(more) > 0:
		return corruption("bytes follow the end record")
	case errors.Is(err, io.EOF):
		return nil
	default:
		return err
	}
}
