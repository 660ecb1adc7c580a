package broker

import (
	"math"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestABacklogIsFetchedAheadAndReadWholeDespiteAnError(t *testing.T) {
	const records = 28 // four to a fetch
	k := NewTopic(t, 1)
	for range records {
		k.Send(0, Record("", strings.Repeat("a", 900_000)))
	}
	r := openClient(t, Config{Brokers: k.Brokers, Topic: k.Name}).NewReader(0, Position{Last: NoFingerprint}, math.MaxInt32)
	defer r.Close()
	var offsets []int64
	foreseen, failures := 0, 0
	for r.At.Next < records {
		if r.ahead != nil && r.ahead.offset == r.At.Next {
			if foreseen++; foreseen == 1 {
				<-r.ahead.done
				k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Err: kerr.NotLeaderForPartition, Count: 1})
			}
		}
		f, err := r.Read(t.Context())
		if err != nil {
			failures++
			continue
		}
		for _, m := range f.Messages {
			offsets = append(offsets, m.Offset)
		}
		f.Release()
	}
	if Same(t, offsets, Span(0, records)); foreseen < 3 || failures != 1 || r.ahead != nil {
		t.Errorf("%d fetches were foreseen, %d failed, and %+v is under way; want 3 or more, 1 and none", foreseen, failures, r.ahead)
	}
}
