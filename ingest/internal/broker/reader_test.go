package broker

import (
	"errors"
	"testing"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// readerOf reads partition 0 from offset 0.
func readerOf(t *testing.T, config Config) *Reader {
	return openClient(t, config).NewReader(0, Position{Last: NoFingerprint}, 1<<20)
}

func TestAGapKeepsTheLastFingerprint(t *testing.T) {
	r := &Reader{leader: &leader{}, At: Position{Last: Fingerprint{Offset: 0, Sum: 5}, Next: 1}}
	q := roomy
	q.offset = 1
	f := resultOf(q, Batch(1, 4, 2))
	r.complete(f)
	if first, last := f.Messages[0].After(), f.Messages[2].After(); first.Last != r.At.Last || last.Last != f.Messages[1].fingerprint() || last.Next != 5 {
		t.Errorf("the jumps lead to %+v and %+v", first, last)
	}
}

func TestARecreatedTopicIsNoticedInAPartitionThatItLacks(t *testing.T) {
	k := NewTopic(t, 2)
	r := readerOf(t, configOf(k))
	r.partition = 1
	r.At = Must(r.Locate(t.Context(), kafka.LastOffset))
	k.Recreate()
	if _, err := r.Read(t.Context()); !errors.Is(err, ErrReplaced) {
		t.Errorf("got %v, want ErrReplaced", err)
	}
}

func TestAReaderGoesBackToWhereTheLogsDiverge(t *testing.T) {
	// Each case has read up to offset 100. The leader's log is given by the first offset of each of its epochs.
	for name, c := range map[string]struct {
		read   epochSpan
		starts map[int32]int64
		want   int64
	}{
		"a clean election":             {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 100}, 100},
		"a clean one, with a backlog":  {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 110}, 100},
		"an epoch with no record":      {epochSpan{2, 100, noEpoch}, map[int32]int64{0: 0, 4: 100}, 100},
		"older records after latest":   {epochSpan{2, 90, noEpoch}.including(1, 90, 100), map[int32]int64{1: 0, 4: 110}, 100},
		"part of the epoch is lost":    {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 70}, 70},
		"the whole epoch is lost":      {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 4: 40}, 40},
		"the leader had more before":   {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 4: 110}, 50},
		"an epoch that was never read": {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 1: 40, 4: 110}, 40},
		"nothing is left":              {epochSpan{2, 50, 0}, map[int32]int64{4: 0}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			k := NewTopic(t, 1)
			for range 4 {
				Check(k.Fake.MoveTopicPartition(k.Name, 0, (k.Fake.LeaderFor(k.Name, 0)+1)%3))
			}
			k.Send(0, Rows(0, 120)...)
			k.Fake.ControlKey(int16(kmsg.OffsetForLeaderEpoch), func(request kmsg.Request) (kmsg.Response, error, bool) {
				k.Fake.KeepControl()
				asked := request.(*kmsg.OffsetForLeaderEpochRequest).Topics[0].Partitions[0].LeaderEpoch
				response := request.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
				response.Topics = []kmsg.OffsetForLeaderEpochResponseTopic{{Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{endOffsetFor(asked, c.starts)}}}
				return response, nil, true
			})
			r := readerOf(t, configOf(k))
			old := Position{100, NoFingerprint, lineage{k.ID, c.read}}
			r.At = old
			first := Must(r.Read(t.Context())).Messages[0]
			if c.want == 100 {
				if first.Jump != nil || first.Offset != 100 {
					t.Errorf("got %+v, want the record at offset 100", first)
				}
			} else if first.Jump == nil || !first.Jump.Gap || first.Jump.Truncated != 100-c.want || r.At.Next != c.want || !old.Before(r.At) || r.At.Before(old) {
				t.Errorf("got %+v to %+v, want a gap that leads to offset %d", first.Jump, r.At, c.want)
			} else if next := Must(r.Read(t.Context())).Messages[0]; next.Offset != c.want {
				t.Errorf("then got offset %d, want %d", next.Offset, c.want)
			}
		})
	}
}

// endOffsetFor answers as a broker's cache of leader epochs does, for an epoch before its newest.
func endOffsetFor(asked int32, starts map[int32]int64) kmsg.OffsetForLeaderEpochResponseTopicPartition {
	answer := kmsg.OffsetForLeaderEpochResponseTopicPartition{LeaderEpoch: asked}
	for epoch := int32(0); ; epoch++ {
		if start, ok := starts[epoch]; ok && epoch > asked {
			answer.EndOffset = start
			return answer
		} else if ok {
			answer.LeaderEpoch = epoch
		}
	}
}

func TestALeaderFromAnEarlierEpochIsNotBelieved(t *testing.T) {
	k := NewTopic(t, 1)
	r := readerOf(t, configOf(k))
	r.At = Position{100, NoFingerprint, lineage{k.ID, startOfEpoch(1, 50)}}
	if _, err := r.Read(t.Context()); !IsRoutine(err) || r.At.Next != 100 {
		t.Errorf("got %v at offset %d, want a routine error at 100", err, r.At.Next)
	}
}

func TestAJumpPastDeletedRecordsKeepsTheTopicsID(t *testing.T) {
	k := NewTopic(t, 2)
	r := readerOf(t, configOf(k))
	r.partition = 1
	k.Send(1, Rows(0, 5)...)
	k.Expire(1, 3)
	if m := Must(r.Read(t.Context())).Messages[0]; m.Jump.Lost != 3 || r.At.Next != 3 || r.At.TopicID != k.ID {
		t.Errorf("got %+v to %+v, want 3 lost and the topic's id", m.Jump, r.At)
	}
}
