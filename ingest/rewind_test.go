package ingest

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

func (s *server) rewind(offset int64, partitions ...int32) error {
	return s.sources.Rewind(s.t.Context(), "actors", schema.SourceRewind{Offset: &offset, Partitions: partitions})
}

func TestARewindAppliesRecordsAgainDespiteTheirSeqs(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		k, began := NewTopic(t, 2), time.Now().Add(-time.Hour)
		for x := range int64(6) {
			r := Sequenced(x, "w", int(x))
			r.Timestamp = began.Add(time.Duration(x) * time.Minute)
			k.Send(int32(x%2), r)
		}
		s := newServer(t, plainTable).start(map[bool]Source{false: sourceOf(k), true: groupOf(k)}[grouped])
		s.awaitOffsets(3, 3)
		for _, c := range []struct {
			to   schema.SourceRewind
			want []int64
		}{
			{schema.SourceRewind{Offset: new(schema.Earliest)}, Span(0, 6)},
			{schema.SourceRewind{Offset: new(int64(1)), Partitions: []int32{1}}, []int64{3, 5}},
			{schema.SourceRewind{Time: new(began.Add(150 * time.Second))}, Span(3, 6)},
			{schema.SourceRewind{Time: new(time.Now())}, nil},
			{schema.SourceRewind{Offset: new(schema.Latest)}, nil},
		} {
			s.call("clear")
			Check(s.sources.Rewind(t.Context(), "actors", c.to))
			s.awaitOffsets(3, 3)
			Same(t, sorted(s.held()), c.want)
		}
	}
}

func TestARewindIsAGap(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, step("a", 0), step("a", 1))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(2)
	Check(s.rewind(0))
	s.awaitOffsets(2)
	Same(t, s.joined(), []int64{0, 0})
}

func TestARewindOutlastsAHandoff(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 10)...)
	full := newServer(t, queueTable).start(groupOf(k))
	full.take(4)
	full.await("a full queue", func(got status) bool { return got.Rows == 8 })
	Eventually(t, "the commit", func() bool { return k.Committed() == 8 }, func() any { return full.status() })
	if Check(full.rewind(2)); k.Committed() != 2 {
		t.Errorf("the group's offset is %d, want 2", k.Committed())
	}
	full.stop()
	other := newServer(t, plainTable).start(groupOf(k))
	other.awaitOffsets(10)
	other.wantRows(Span(2, 10)...)
}

func TestARefusedRewindChangesNothing(t *testing.T) {
	k := NewTopic(t, 3)
	k.Send(0, Rows(0, 3)...)
	k.Send(1, Row(3))
	source := sourceOf(k)
	source.Partitions = []int32{0, 1}
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(3, 1)
	refuses := func(err error, code fault.Code, want string) {
		t.Helper()
		if !errors.Is(err, code) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s with %q", err, code, want)
		}
	}
	refuses(s.rewind(2), fault.Invalid, "partition 1: offset 2 is outside its log; want 0 to 1")
	refuses(s.rewind(0, 0, 2), fault.Invalid, "does not read partition 2; it reads [0 1]")
	refuses(s.sources.Rewind(t.Context(), "other", schema.SourceRewind{}), fault.NotFound, `"other"`)
	s.journal.refuse(fault.OutOfSpace.Errorf("the disk is full"))
	refuses(s.rewind(0), fault.OutOfSpace, "the disk is full")
	s.journal.refuse(nil)
	broken := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets}, Partitions: []int32{1}, Err: kerr.KafkaStorageError, Count: -1})
	refuses(s.rewind(0), fault.Unavailable, "partition 1")
	broken.Remove()
	k.Send(0, Row(4))
	s.awaitOffsets(4, 1)
	Same(t, sorted(s.held()), Span(0, 5))
}

func TestARewindRevivesASourceWhoseTopicWasMadeAgain(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		k := NewTopic(t, 2)
		k.Send(0, Rows(0, 3)...)
		k.Send(1, Row(3))
		source := map[bool]Source{false: sourceOf(k), true: groupOf(k)}[grouped]
		s := newServer(t, plainTable).start(source)
		s.awaitOffsets(3, 1)
		s.stop()
		k.Recreate() // with one partition
		k.Send(0, Rows(4, 9)...)
		s.start(source).awaitState(failed, "replayring rewind")
		Check(s.rewind(schema.Earliest))
		s.awaitOffsets(5)
		s.stop()
		k.Grow(2)
		k.Send(1, Row(9))
		s.start(source).awaitOffsets(5, 1)
		Same(t, sorted(s.held()), Span(0, 10))
	}
}
