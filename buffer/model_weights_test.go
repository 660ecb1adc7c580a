package buffer_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// weightsModel is the weights "w" that some trials keep beside the table.
type weightsModel struct {
	size    int // 0 in a trial without them
	version int64
	data    []byte // nil until they are made
}

func init() {
	features = append(features, feature{
		events: []string{"publish", "publish given up", "publish cut by a crash", "publish during a dump", "weights restored"},
		choose: func(tr *trial) {
			if tr.chance(3) {
				stateOf[weightsModel](tr).size = pick(tr.random, 1, 4096, 3*4096+5)
			}
		},
		actions: func(tr *trial) []func() {
			switch w := stateOf[weightsModel](tr); {
			case w.size == 0:
				return nil
			case w.data == nil:
				return []func(){tr.makeWeights}
			}
			return []func(){tr.publish, tr.failToPublish, tr.seldom(tr.crashWhilePublishing), tr.seldom(tr.publishDuringDump), tr.seldom(tr.restoreWeights)}
		},
		compare: func(tr *trial) {
			if w := stateOf[weightsModel](tr); w.data != nil {
				tr.ExpectWeights(w.version, w.data)
			}
		},
	})
}

func (tr *trial) makeWeights() {
	w := stateOf[weightsModel](tr)
	tr.Make("variable/w", graphtest.WeightsOf(w.size))
	w.version, w.data = -1, make([]byte, w.size)
	tr.publish()
}

// nextWeights changes up to three bytes, so that some blocks stay as they were.
func (tr *trial) nextWeights() []byte {
	data := slices.Clone(stateOf[weightsModel](tr).data)
	for range tr.random.IntN(4) {
		data[pick(tr.random, tr.random.IntN(len(data)), len(data)-1)]++
	}
	return data
}

func (tr *trial) publish() {
	w := stateOf[weightsModel](tr)
	w.version, w.data = w.version+1, tr.nextWeights()
	if got := tr.Publish(w.data); got != w.version {
		tr.t.Fatalf("published version %d, want %d", got, w.version)
	}
	tr.seen["publish"]++
}

func (tr *trial) failToPublish() {
	file, query, want := graphtest.WeightsFile(tr.nextWeights()), "", fault.OutOfSpace
	switch tr.random.IntN(3) {
	case 0:
		file, want = file[:tr.random.IntN(len(file))], fault.Malformed
	case 1:
		query, want = fmt.Sprint("if_version=", stateOf[weightsModel](tr).version+1), fault.Aborted
	default:
		tr.journal.Refusal = want
	}
	_, err := tr.TryPublish(query, bytes.NewReader(file))
	tr.journal.Refusal = nil
	tr.Refused(err, want)
	tr.seen["publish given up"]++
}

// crashWhilePublishing leaves a version's parts in the log, and not its commit.
func (tr *trial) crashWhilePublishing() {
	tr.Publish(tr.nextWeights())
	tr.restartFrom(tr.journal.Sets[:len(tr.journal.Sets)-1])
	tr.seen["publish cut by a crash"]++
}

func (tr *trial) publishDuringDump() {
	var dump graphtest.Journal
	cut := len(tr.journal.Sets)
	tr.Check(tr.Dump(context.Background(), func() error { return nil }, func(part *effect.Set) error {
		pick(tr.random, tr.publish, tr.failToPublish)()
		return dump.Keep(part)
	}))
	tr.restartFrom(append(dump.Sets, tr.journal.Sets[cut:]...))
	tr.seen["publish during a dump"]++
}

// restoreWeights takes them back over versions that are published after a checkpoint's commit, and that the model never sees.
func (tr *trial) restoreWeights() {
	var saved graphtest.Journal
	tr.Check(tr.Checkpoint(context.Background(), nil, &graph.Selection{Variables: []string{"w"}}, func(set *effect.Set) error {
		if len(set.Changes) == 0 {
			tr.publish()
		} else {
			tr.Publish(tr.nextWeights())
		}
		return saved.Keep(set)
	}))
	tr.Check(tr.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{Replace: true}))
	tr.seen["weights restored"]++
}
