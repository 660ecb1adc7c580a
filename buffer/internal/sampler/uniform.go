package sampler

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

func init() { kinds[schema.Uniform] = func(c Config) Sampler { return &uniform{base{c}} } }

// uniform draws ranks evenly. Ranks follow ids, so a seed's rows do not depend on where they lie.
type uniform struct{ base }

func (*uniform) Validate(*Params) error { return nil }

// evenShare is how many even draws are worth a core.
const evenShare = 16 << 10

// evenDraw is the arguments of a Draw.
type evenDraw struct {
	from     rows.Set
	among    Among
	key      random.Key
	slots    []rows.Slot
	hasRanks bool // whether slots holds the ranks already
}

var drawEvenly = parallel.NewLoop((*evenDraw).draw)

func (d *evenDraw) draw(from, to int) {
	slots, key, count := d.slots[from:to], d.key.Skip(from), d.among.Count
	if !d.hasRanks {
		for i := range slots {
			slots[i] = key.Below(i, count)
		}
	}
	d.from.Select(d.among.First, slots)
}

func (u *uniform) Draw(work *device.Work, p *Params, among Among, key random.Key, slots []rows.Slot) error {
	if p.Distinct {
		if err := distinct(work, key, among.Count, slots); err != nil {
			return err
		}
	}
	drawEvenly.Run(evenDraw{u.Drawable, among, key, slots, p.Distinct}, len(slots), evenShare)
	return nil
}

func (*uniform) Weigh(_ *Params, among Among, _ []rows.Slot, probabilities, weights []float32) {
	rows.Fill(probabilities, 1/float32(among.Count))
	rows.Fill(weights, 1)
}

// distinct fills ranks with different numbers below n. It picks them by Floyd's method, and shuffles as it goes.
func distinct(work *device.Work, key random.Key, n int, ranks []int32) error {
	seen, err := rows.NewSeen(work, len(ranks))
	if err != nil {
		return err
	}
	for i := range ranks {
		top := n - len(ranks) + i
		rank := key.Below(2*i, top+1)
		if !seen.Add(rank) {
			rank = int32(top)
			seen.Add(rank)
		}
		other := key.Below(2*i+1, i+1)
		ranks[i] = ranks[other]
		ranks[other] = rank
	}
	return nil
}
