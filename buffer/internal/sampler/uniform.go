package sampler

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/parallel"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

func init() { kinds[schema.Uniform] = func(c Config) Sampler { return &uniform{base{c}} } }

// uniform draws ranks evenly. Ranks follow ids, so a seed's rows do not depend on where they lie.
type uniform struct{ base }

func (u *uniform) Validate(p *Params) error {
	if p.Newest > 0 && u.Definition.IsPool() {
		return fault.Invalid.Errorf("newest needs a table that evicts the oldest, and this one has evict %q: it may lack some of the newest rows", u.Definition.Evict)
	}
	return nil
}

func (u *uniform) Draw(work *device.Work, p *Params, among Among, key random.Key, into Drawn) error {
	if p.Distinct {
		if err := distinct(work, key, among.Count, into.Slots); err != nil {
			return err
		}
	}
	drawEvenly.Run(evenDraw{u.Drawable, among, key, into, p.Distinct}, len(into.Slots), evenShare)
	return nil
}

// evenShare is how many even draws are worth a core.
const evenShare = 8 << 10

// evenDraw is the arguments of a Draw.
type evenDraw struct {
	set      rows.Set
	among    Among
	key      random.Key
	into     Drawn
	hasRanks bool // whether the slots hold the ranks already
}

var drawEvenly = parallel.NewLoop((*evenDraw).draw)

func (d *evenDraw) draw(from, to int) {
	into, key, count := d.into.part(from, to), d.key.Skip(from), d.among.Count
	if slots := into.Slots; !d.hasRanks {
		for i := range slots {
			slots[i] = key.Below(i, count)
		}
	}
	d.set.Select(d.among.First, into.Slots)
	rows.Fill(into.Probabilities, 1/float32(count))
	rows.Fill(into.Weights, 1)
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
