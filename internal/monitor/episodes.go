package monitor

import (
	"math"
	"sync"

	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/schema"
)

const (
	keptEpisodes = 500
	// One hold of the lock reads at most stepsAtOnce rows, and rewardBytesAtOnce.
	stepsAtOnce       = 2048
	rewardBytesAtOnce = 64 << 10
	holdsPerLook      = 128
	mostStreams       = 1 << 16
)

// Episode is one that has ended, and of which every row was read.
type Episode struct {
	LastID int64 `json:"last_id"`
	Length int64 `json:"length"`
	// Return is undiscounted. It is null if it is not finite, or if the table has no reward.
	Return *float64 `json:"return"`
}

// follower adds up episodes from the rows that have come since its last look, so appends do no work for it.
type follower struct {
	mu    sync.Mutex
	next  int64
	open  map[int64]progress // by stream
	ended []Episode
}

type progress struct {
	sum    float64
	length int64
	broken bool // some of its rows were not read
}

// catchUp reads up to the id end, skipping rows if there are too many, and returns the latest episodes.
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
		f.prepare(steps[0].ID)
		for _, step := range steps {
			f.take(step, rewarded)
		}
	}
	return append([]Episode{}, f.ended...), nil
}

// prepare comes before the rows from an id on.
func (f *follower) prepare(id int64) {
	if f.open == nil || len(f.open) > mostStreams {
		f.open = map[int64]progress{}
	}
	if id > f.next {
		for stream := range f.open {
			f.open[stream] = progress{broken: true}
		}
	}
}

func (f *follower) take(step inspect.Step, rewarded bool) {
	p, known := f.open[step.Stream]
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
