package ingest

import (
	"slices"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestAThrottledFetchIsMadeAgainAndSmaller(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 3)...)
	k.Fake.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.Fake.KeepControl()
		response := request.ResponseKind().(*kmsg.FetchResponse)
		response.ThrottleMillis = 1
		return response, nil, request.(*kmsg.FetchRequest).MaxBytes > 100<<10
	})
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(3)
	k.Send(0, Row(3))
	if got := s.awaitOffsets(4); got.LastError != "" {
		t.Errorf("the last error is %q, want none", got.LastError)
	}
	s.wantRows(0, 1, 2, 3)
}

func TestTheListedBrokerIsOnlyForTheFirstConnection(t *testing.T) {
	k := NewTopic(t, 1)
	Check(k.Fake.MoveTopicPartition(k.Name, 0, 0))
	k.Send(0, Row(0))
	source := groupOf(k)
	source.Brokers = k.Brokers[:1]
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(1)
	Check(k.Fake.RemoveNode(0))
	k.Brokers = k.Fake.ListenAddrs()
	k.Client = k.Connect()
	k.Send(0, Row(1))
	s.awaitOffsets(2)
	Eventually(t, "the commit", func() bool { return k.Committed() == 2 }, func() any { return s.status() })
}

func TestAnOutageIsSeriousOnceItOutlastsTheGrace(t *testing.T) {
	var o outage
	routine := kafka.NotLeaderForPartition
	got := []bool{o.serious(routine, time.Hour), o.serious(kafka.TopicAuthorizationFailed, time.Hour)}
	o.since = o.since.Add(-time.Hour)
	got = append(got, o.serious(routine, time.Hour), o.serious(nil, time.Hour), o.serious(routine, time.Hour))
	if want := []bool{false, true, true, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRoutineErrorsCauseNoWarning(t *testing.T) {
	k := NewTopic(t, 1)
	var faults []*kfake.FaultHandle
	inject := func(codes []*kerr.Error, keys ...kmsg.Key) {
		for _, key := range keys {
			for _, code := range codes {
				faults = append(faults, k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: code}))
			}
		}
	}
	moving := []*kerr.Error{kerr.NotCoordinator, kerr.CoordinatorLoadInProgress}
	s := newServer(t, plainTable)
	s.options.timing.grace = time.Hour
	inject([]*kerr.Error{kerr.CoordinatorNotAvailable}, kmsg.FindCoordinator)
	inject(moving[:1], kmsg.JoinGroup, kmsg.SyncGroup)
	inject(moving[1:], kmsg.OffsetFetch)
	inject(moving, kmsg.Heartbeat, kmsg.OffsetCommit)
	inject([]*kerr.Error{kerr.NotLeaderForPartition, kerr.OffsetNotAvailable}, kmsg.ListOffsets, kmsg.Fetch)
	s.start(groupOf(k))
	for x := range int64(3) {
		k.Send(0, Row(x))
		s.awaitOffsets(x + 1)
		Eventually(t, "the commit", func() bool {
			return k.Fake.GroupInfo(groupOf(k).Group).Commits[k.Name][0].Offset == x+1
		}, func() any { return s.status() })
		Check(k.Fake.MoveTopicPartition(k.Name, 0, (k.Fake.LeaderFor(k.Name, 0)+1)%3))
		k.Fake.RehashCoordinators()
	}
	for _, fault := range faults {
		Check(fault.Wait(Patient(t), 1))
	}
	s.stop()
	if got := s.status().LastError; got != "" {
		t.Errorf("the last error is %q, want none", got)
	}
}

func TestAGroupThatRefusesSaysWhatToDoAtOnce(t *testing.T) {
	for code, want := range map[*kerr.Error]string{
		kerr.GroupAuthorizationFailed: "Read on its group", kerr.GroupMaxSizeReached: "group.max.size", kerr.InvalidSessionTimeout: "group.max.session.timeout.ms",
	} {
		k := NewTopic(t, 1)
		refusing := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.JoinGroup}, Err: code, Count: -1})
		s := newServer(t, plainTable)
		s.options.timing.grace = time.Hour
		s.start(groupOf(k)).awaitState(retrying, want)
		refusing.Remove()
		s.awaitOffsets(0)
	}
}
