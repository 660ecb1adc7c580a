package buffer

import (
	"encoding/binary"
	"errors"
	"io"
	"math"

	"github.com/replayring/replayring/buffer/internal/copies"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// partBytes is how much of a copy is moved at a time: to or from a client, or into one stored change.
const partBytes = 1 << 20

// inParts calls do for each part of a range of a copy. The part is valid during the call.
func inParts(hold *copies.Hold, from, to int, do func(part []byte) error) error {
	for ; from < to; from += partBytes {
		if err := hold.Use(func(data []byte) error { return do(data[from:min(from+partBytes, to)]) }); err != nil {
			return err
		}
	}
	return nil
}

// Draft is a version that has not been published. Release must follow, whether or not it is.
type Draft struct {
	of     *Weights
	hold   *copies.Hold
	logged int
}

// Receive reads a safetensors file with exactly the weights' tensors, in any order. It needs no lock.
// If the file stalls and its memory is needed, it calls interrupt, which must make a Read fail.
func (w *Weights) Receive(file io.Reader, interrupt func()) (*Draft, error) {
	hold, err := w.pool.Take(interrupt)
	if err != nil {
		return nil, w.wrap(err)
	}
	if err := w.fill(hold, file); err != nil {
		hold.Release()
		return nil, w.wrap(err)
	}
	return &Draft{of: w, hold: hold}, nil
}

// Release ends the draft's use of its memory.
func (d *Draft) Release() { d.hold.Release() }

func (w *Weights) fill(hold *copies.Hold, file io.Reader) error {
	var tensors []tensor.Tensor
	err := hold.Use(func([]byte) (err error) { // within Use, so that a revoked hold is reported as such
		tensors, err = w.readHeader(file)
		return err
	})
	if err != nil {
		return err
	}
	for _, t := range tensors {
		from := w.offsets[t.Name]
		if err := inParts(hold, from, from+sizeOf(t), func(part []byte) error { return readPart(file, part) }); err != nil {
			return err
		}
	}
	return hold.Use(func([]byte) error {
		n, err := io.ReadFull(file, make([]byte, 1))
		switch {
		case n > 0:
			return fault.Malformed.Errorf("safetensors: the data goes on after the %d bytes of its tensors", w.size)
		case errors.Is(err, io.EOF):
			return nil
		}
		return fault.Malformed.Errorf("the body did not end: %w", err)
	})
}

// readHeader returns the file's tensors in the order of their data, once it knows that they are the right ones.
func (w *Weights) readHeader(file io.Reader) ([]tensor.Tensor, error) {
	var prefix [8]byte
	if err := readPart(file, prefix[:]); err != nil {
		return nil, err
	}
	// Another writer may spell the names with escapes, and have metadata of its own.
	length, limit := binary.LittleEndian.Uint64(prefix[:]), uint64(3*len(w.header)+1<<20)
	if length > limit {
		return nil, fault.Malformed.Errorf("the body must be a safetensors file, whose header has at most %d bytes; this one claims %d", limit, length)
	}
	header := make([]byte, length)
	if err := readPart(file, header); err != nil {
		return nil, err
	}
	tensors, _, err := tensor.Decoder{Limits: tensor.Limits{Rank: math.MaxInt32, Tensors: math.MaxInt32}}.SafetensorsHeader(header)
	if err != nil {
		return nil, err
	}
	specs := make([]schema.NamedSpec, len(tensors))
	for i, t := range tensors {
		specs[i] = schema.NamedSpec{Name: t.Name, DType: t.DType, Shape: t.Shape}
	}
	if difference := w.definition.Difference(specs); difference != "" {
		return nil, fault.Invalid.Errorf("it has another layout: its %s", difference)
	}
	return tensors, nil
}

func readPart(file io.Reader, part []byte) error {
	if _, err := io.ReadFull(file, part); err != nil {
		return fault.Malformed.Errorf("the safetensors file did not arrive whole: %w", err)
	}
	return nil
}

// Pinned is one version of some weights, which can be read with no lock. Release must follow.
type Pinned struct {
	of      *Weights
	version int64
	hold    *copies.Hold // nil with NoVersion
}

// Pin returns the current version, which must exist, for a client. A later publisher that lacks memory may take it away,
// and then calls interrupt, which must make a Write fail.
func (tx *Tx) Pin(w *Weights, interrupt func()) (*Pinned, error) {
	hold, err := w.current.hold.Share(copies.Reading, interrupt)
	if err != nil {
		return nil, w.wrap(err)
	}
	return &Pinned{w, w.current.version, hold}, nil
}

// Version returns the version that is pinned.
func (p *Pinned) Version() int64 { return p.version }

// FileSize returns how many bytes Send writes.
func (p *Pinned) FileSize() int { return len(p.of.header) + p.of.size }

// Send writes the version as a safetensors file. If it fails, what it has written is still the start of that file.
func (p *Pinned) Send(file io.Writer) error {
	write := func(part []byte) error {
		_, err := file.Write(part)
		return err
	}
	if err := write(p.of.header); err != nil {
		return p.of.wrap(err)
	}
	return p.of.wrap(inParts(p.hold, 0, p.of.size, write))
}

// Release lets the version's memory be used again.
func (p *Pinned) Release() { p.hold.Release() }
