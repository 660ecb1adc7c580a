package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/episode"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// news is what a transaction has done to episodes. Followers cannot undo, so they are told at Commit.
type news struct {
	events []event
	// downloading says that some rewards are on their way from a GPU, and must be there by Commit.
	downloading bool
}

type event struct {
	follower *episode.Follower
	kind     eventKind
	steps    episode.Steps // of an append
	streams  []int64       // of a removal or a gap
	ids      []rows.ID     // of a removal
	id       rows.ID       // of a gap
}

type eventKind uint8

const (
	rowsAppended eventKind = iota
	rowsRemoved
	tableCleared
	gapInSome
	gapBelow
	gapInAll
)

func (n *news) publish() {
	for i := range n.events {
		switch e := &n.events[i]; e.kind {
		case rowsAppended:
			e.follower.Append(&e.steps)
		case rowsRemoved:
			e.follower.Remove(e.streams, e.ids)
		case tableCleared:
			e.follower.Clear()
		case gapInSome:
			e.follower.Gap(e.streams, e.id)
		case gapBelow:
			e.follower.GapBelow(e.id, e.streams)
		case gapInAll:
			e.follower.GapInAll()
		}
	}
}

// add returns a new event, for the caller to fill in.
func (n *news) add(t *Table, kind eventKind) *event {
	n.events = append(n.events, event{})
	e := &n.events[len(n.events)-1]
	e.follower, e.kind = t.follower, kind
	return e
}

func (n *news) reset() { n.events, n.downloading = cleared(n.events), false }

// follow gives a table a follower if its episodes can end.
func (t *Table) follow() {
	if t.columns.WithRole(column.EndFlag) >= 0 {
		t.follower, t.reward = episode.NewFollower(t.links), t.columns.WithRole(column.Reward)
	}
}

// Follows reports whether an append reads a column on the host, to follow episodes.
func (t *Table) Follows(column int) bool { return t.follower != nil && column == t.reward }

// insertAndFollow is insert, and notes the rows for the table's follower.
func (tx *Tx) insertAndFollow(t *Table, in Batch, first rows.ID, n int, offline bool) (err error) {
	if t.follower == nil {
		return t.insert(&tx.Tx, in, n, offline)
	}
	// Rewards on a GPU must not cost a wait. They come with insert's wait for the end flags if it has one.
	// Otherwise they come with the request's last wait, which Prepare then makes.
	var rewards episode.Rewards
	early := t.links.EndsAreOnGPU(in)
	if early {
		rewards, err = tx.fetchRewards(t, in)
	}
	if err == nil {
		err = t.insert(&tx.Tx, in, n, offline)
	}
	if err == nil && !early {
		rewards, err = tx.fetchRewards(t, in)
		tx.news.downloading = tx.news.downloading || t.reward >= 0 && in[t.reward].GPU != nil
	}
	if err != nil {
		return err
	}
	places, flags := t.links.Batch()
	tx.Work.Keep(device.HostSpan(elem.Bytes(places))) // insert has kept the rewards
	tx.Work.Keep(device.HostSpan(elem.Bytes(flags)))
	s := &tx.news.add(t, rowsAppended).steps
	s.First, s.Places, s.Flags, s.Rewards = first, places, flags, rewards
	s.Numbers, s.Positions, s.Placed = tx.kept(in, column.Step), tx.kept(in, column.Position), in.Has(column.Position) || in.Has(column.Gap)
	return nil
}

// kept returns an input of integers in host memory, which then lasts until Commit. It returns nil if the input is absent.
func (tx *Tx) kept(in Batch, column int) []int64 {
	if !in.Has(column) {
		return nil
	}
	tx.Work.Keep(in[column].Span)
	return elem.View[int64](in[column].Host)
}

func (tx *Tx) fetchRewards(t *Table, in Batch) (episode.Rewards, error) {
	if t.reward < 0 {
		return episode.Rewards{}, nil
	}
	data, err := tx.Work.Download(in[t.reward].Span)
	return episode.Rewards{DType: in[t.reward].DType, Data: data}, err
}

// followRemoval comes before the rows go.
func (tx *Tx) followRemoval(t *Table, slots []rows.Slot) error {
	if t.follower == nil {
		return nil
	}
	ids, err := device.Scratch[rows.ID](tx.Work, len(slots))
	if err != nil {
		return err
	}
	t.index.IDs(slots, ids)
	streams, err := device.Scratch[int64](tx.Work, len(ids))
	if err != nil {
		return err
	}
	t.links.Get(slots, elem.Bytes(streams))
	tx.Work.Keep(device.HostSpan(elem.Bytes(streams)))
	tx.Work.Keep(device.HostSpan(elem.Bytes(ids)))
	e := tx.news.add(t, rowsRemoved)
	e.streams, e.ids = streams, ids
	return nil
}

func (tx *Tx) followClear(t *Table) {
	if t.follower != nil {
		tx.news.add(t, tableCleared)
	}
}

func (tx *Tx) followCut(t *Table, streams []int64, all bool) {
	switch _, next := t.index.Bounds(); {
	case t.follower == nil:
	case all:
		tx.news.add(t, gapInAll)
	default:
		e := tx.news.add(t, gapInSome)
		e.streams, e.id = streams, next
	}
}

func (tx *Tx) followCutBelow(t *Table, id rows.ID, streams []int64) {
	if t.follower != nil {
		tx.Work.Keep(device.HostSpan(elem.Bytes(streams)))
		e := tx.news.add(t, gapBelow)
		e.streams, e.id = streams, id
	}
}

// followReplay notes that the table's rows came before the follower did, so any stream may be in the middle of an episode.
func (t *Table) followReplay() {
	if _, next := t.index.Bounds(); t.follower != nil && next > 0 {
		t.follower.GapInAll()
	}
}
