package ingest

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestABacklogOnUnevenPartitionsIsFedInTheOrderOfItsTimestamps(t *testing.T) {
	k, random, began := NewTopic(t, 3), rand.New(rand.NewPCG(1, 0)), time.Now().Add(-time.Hour)
	var records [3][]*kgo.Record
	for x := range int64(1500) { // the first partition takes three fetches, and the last has the newest rows
		r, partition := Row(x), max(0, random.IntN(10)-8)
		if x >= 1400 {
			partition = 2
		}
		r.Timestamp, r.Value = began.Add(time.Duration(x)*time.Millisecond), append(r.Value, strings.Repeat(" ", 8<<10)...)
		records[partition] = append(records[partition], r)
	}
	for partition, some := range records {
		k.Send(int32(partition), some...)
	}
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(int64(len(records[0])), int64(len(records[1])), int64(len(records[2])))
	s.wantRows(Span(0, 1500)...)
}

func TestAPartitionThatCannotBeReadDoesNotHoldUpTheOthers(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, Row(0))
	k.Send(1, Row(1))
	resume := k.Stall()
	s := newServer(t, plainTable).start(sourceOf(k))
	s.await("the other partition's row", func(got status) bool { return got.Rows == 1 })
	resume()
	s.awaitOffsets(1, 1)
	s.wantRows(1, 0)
}

func TestARecordFromTheFutureTakesItsTurnNow(t *testing.T) {
	_, p := lonePartition(t)
	future := time.Now().AddDate(1, 0, 0).UnixMilli()
	if turn := p.decode(nil, []broker.Message{{Timestamp: future}})[0].turn; turn > time.Now().UnixMilli() {
		t.Errorf("its turn is %d", turn)
	}
}
