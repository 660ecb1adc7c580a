package episode

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// ends turns the terminated and truncated fields of the batch that is being appended into its rows' flags.
type ends struct {
	columns [2]int // of the two fields, or -1
	flags   []Flags
}

// ReadEnds must come before Added, with a batch of n rows. The fields may be on a GPU. It calls meanwhile
// after asking for them and before waiting, so that one wait can serve other downloads too.
func (l *Links) ReadEnds(work *device.Work, in column.Batch, n int, meanwhile func() error) (err error) {
	var fields [2]device.Array
	for i, c := range l.ends.columns {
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
	if l.ends.flags, err = device.Scratch[Flags](work, n); err != nil {
		return err
	}
	clear(l.ends.flags)
	for i, flags := range [...]Flags{EndsEpisode | Terminated, EndsEpisode} {
		if l.ends.columns[i] < 0 {
			continue
		}
		values, err := device.ReadAs[bool](work, fields[i], tensor.Bool)
		if err != nil {
			return err
		}
		for row, set := range values {
			if set {
				l.ends.flags[row] |= flags
			}
		}
	}
	return nil
}

// BatchFlags returns the flags that ReadEnds has read, which are scratch memory.
func (l *Links) BatchFlags() []Flags { return l.ends.flags }

// EndsAreOnGPU reports whether ReadEnds would wait for a GPU.
func (l *Links) EndsAreOnGPU(in column.Batch) bool {
	a, b := l.ends.columns[0], l.ends.columns[1]
	return a >= 0 && in[a].GPU != nil || b >= 0 && in[b].GPU != nil
}
