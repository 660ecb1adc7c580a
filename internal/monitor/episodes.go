package monitor

import (
	"math"
	"sync"

	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/schema"
)

const (
	keptEpisodes = 500
	// The table's lock is held for at most this many rows, and this many bytes of rewards, at a time.
	stepsAtOnce       = 2048
	rewardBytesAtOnce = 64 << 10
	holdsPerLook      = 128     // how often one request takes the lock. It skips any older rows
	mostStreams       = 1 << 16 // past this, the unfinished episodes are forgotten
)

// Episode is a finished episode. Only those whose rows were all read are reported.
type Episode struct {
	LastID int64 `json:"last_id"`
	Length int64 `json:"length"`
	// Return is undiscounted. It is null if it is not finite, or if the table has no reward.
	Return *float64 `json:"return"`
}

// follower sums up a table's episodes. It reads the new rows when statistics are asked for, so it costs appends nothing.
type follower struct {
	mu    sync.Mutex
	next  int64              // the id after the last row read
	open  map[int64]progress // the unfinished episode of each stream
	ended []Episode
}

type progress struct {
	sum    float64
	length int64
	broken bool // some of its rows were not read
}

// catchUp reads the new rows with ids below end, or only the newest if there are too many, and returns the latest episodes.
func (f *follower) catchUp(end int64, table *schema.Table, read func(from int64, n int) ([]inspect.Step, error)) ([]Episode, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	reward, rewarded := table.Fields[*table.Episodes.Reward]
	width, _ := reward.Size()
	n := min(max(rewardBytesAtOnce/max(width, 1), 1), stepsAtOnce)
	for from := max(f.next, end-int64(n*holdsPerLook)); from < end; from = f.next {
		steps, err := read(from, n)
		if err != nil {
			return nil, err
		}
		if len(steps) == 0 {
			break
		}
		f.skipTo(steps[0].ID)
		for _, step := range steps {
			f.take(step, rewarded)
		}
	}
	return append([]Episode{}, f.ended...), nil
}

// skipTo prepares to read from an id on. If that skips rows, they may have been any stream's, so all open episodes are broken.
func (f *follower) skipTo(id int64) {
	if f.open == nil || len(f.open) > mostStreams {
		f.open = map[int64]progress{}
	}
	if id > f.next {
		for stream := range f.open {
			f.open[stream] = progress{broken: true}
		}
	}
}

// take adds a row to its stream's episode, and records the episode if the row ends it.
func (f *follower) take(step inspect.Step, rewarded bool) {
	p, known := f.open[step.Stream]
	// The episode lacks rows if it began before the first row read, or if this row does not follow its last one.
	joinedLate, afterGap := !known && !step.Unlinked, p.length > 0 && step.Unlinked
	p = progress{p.sum + step.Reward, p.length + 1, p.broken || joinedLate || afterGap || step.Cut}
	if step.Ends {
		if episode := (Episode{LastID: step.ID, Length: p.length}); !p.broken {
			if rewarded && !math.IsNaN(p.sum) && !math.IsInf(p.sum, 0) {
				episode.Return = new(p.sum)
			}
			f.ended = append(newest(f.ended, keptEpisodes-1), episode)
		}
		p = progress{}
	}
	f.open[step.Stream], f.next = p, step.ID+1
}
