package sampler

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

func init() { kinds[schema.FIFO] = func(c Config) Sampler { return &fifo{base{c}} } }

// fifo draws the oldest rows. The schema says that its draws consume them.
type fifo struct{ base }

func (f *fifo) Draw(_ *device.Work, _ *Params, among Among, _ random.Key, into Drawn) error {
	rows.Range(f.Drawable, among.First, into.Slots)
	rows.Fill(into.Probabilities, 1)
	rows.Fill(into.Weights, 1)
	return nil
}
