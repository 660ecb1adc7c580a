package sampler

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

func init() { kinds[schema.Uniform] = func(c Config) Sampler { return &uniform{base{c}} } }

// uniform draws ranks evenly. Ranks follow ids, so a seed's rows do not depend on where they lie.
type uniform struct{ base }

func (*uniform) Validate(*Params) error { return nil }

func (u *uniform) Draw(work *device.Work, p *Params, among Among, key random.Key, slots []rows.Slot) error {
	if !p.Distinct {
		for i := range slots {
			slots[i] = key.Below(i, among.Count)
		}
	} else if err := distinct(work, key, among.Count, slots); err != nil {
		return err
	}
	u.Drawable.Select(among.First, slots)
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
