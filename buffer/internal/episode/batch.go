package episode

import (
	"encoding/binary"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// batch is what the links know of the rows that are being appended. Its slices are scratch memory.
type batch struct {
	endColumns [2]int // of the terminated and truncated fields, or -1
	flags      []Flags
	places     []int32 // of the rows' streams
}

// ReadBatch must come before Added, with a batch of n rows. Its end flags may be on a GPU. It calls meanwhile
// after asking for them and before waiting, so that one wait can serve other downloads too.
func (l *Links) ReadBatch(work *device.Work, in column.Batch, n int, meanwhile func() error) (err error) {
	var fields [2]device.Array
	for i, c := range l.batch.endColumns {
		if c >= 0 {
			data, err := work.Download(in[c].Span)
			if err != nil {
				return err
			}
			fields[i] = device.Array{DType: in[c].DType, Shape: in[c].Shape, Span: device.HostSpan(data)}
		}
	}
	if err := meanwhile(); err != nil {
		return err
	}
	if err := work.AwaitDownloads(); err != nil {
		return err
	}
	if l.batch.flags, err = device.Scratch[Flags](work, n); err != nil {
		return err
	}
	if clear(l.batch.flags); l.takesPlacement() {
		if in.Has(column.Step) {
			rows.Fill(l.batch.flags, Numbered)
		}
		addFlags(l.batch.flags, BeforeGap, elem.View[bool](in[column.Gap].Host))
	}
	for i, flags := range [...]Flags{EndsEpisode | Terminated, EndsEpisode} {
		if l.batch.endColumns[i] < 0 {
			continue
		}
		values, err := device.ReadAs[bool](work, fields[i], tensor.Bool)
		if err != nil {
			return err
		}
		addFlags(l.batch.flags, flags, values)
	}
	return l.findStreams(work, in, n)
}

// addFlags adds some flags to the rows where a value is set. Few are, so it skips eight at a time.
func addFlags(to []Flags, flags Flags, where []bool) {
	values := elem.Bytes(where)
	for row := 0; row < len(values); row++ {
		if len(values)-row >= 8 && binary.LittleEndian.Uint64(values[row:]) == 0 {
			row += 7
		} else if values[row] != 0 { // from a GPU, true may be any byte but 0
			to[row] |= flags
		}
	}
}

// findStreams looks up each row's stream. Without _stream, all rows are in stream 0.
func (l *Links) findStreams(work *device.Work, in column.Batch, n int) (err error) {
	if l.batch.places, err = device.Scratch[int32](work, n); err != nil {
		return err
	}
	if next := l.ring.CommittedNext(); in.Has(column.Stream) {
		l.streams.placeRows(elem.View[int64](in[column.Stream].Host), next, l.batch.places)
	} else {
		rows.Fill(l.batch.places, l.streams.place(0, next))
	}
	return nil
}

// Batch returns what ReadBatch has read, for Steps.
func (l *Links) Batch() (places []int32, flags []Flags) { return l.batch.places, l.batch.flags }

// EndsAreOnGPU reports whether ReadBatch would wait for a GPU.
func (l *Links) EndsAreOnGPU(in column.Batch) bool {
	a, b := l.batch.endColumns[0], l.batch.endColumns[1]
	return a >= 0 && in[a].GPU != nil || b >= 0 && in[b].GPU != nil
}
