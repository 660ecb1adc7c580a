package ingest

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func TestAThrottledFetchIsMadeAgainAndSmaller(t *testing.T) {
	k := newTopic(t, 1)
	k.send(0, rows(0, 3)...)
	k.fake.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.fake.KeepControl()
		response := request.ResponseKind().(*kmsg.FetchResponse)
		response.ThrottleMillis = 1
		return response, nil, request.(*kmsg.FetchRequest).MaxBytes > 100<<10
	})
	s := newServer(t, plainTable).start(k.source())
	s.awaitOffsets(3)
	k.send(0, row(3))
	if got := s.awaitOffsets(4); got.LastError != "" {
		t.Errorf("the last error is %q, want none", got.LastError)
	}
	s.wantRows(0, 1, 2, 3)
}

func TestAThrottleHoldsBackRequestsOfItsKindOnly(t *testing.T) {
	keys := []kmsg.Key{
		kmsg.Metadata, kmsg.Fetch, kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch, kmsg.Produce, kmsg.FindCoordinator,
		kmsg.JoinGroup, kmsg.SyncGroup, kmsg.Heartbeat, kmsg.OffsetFetch, kmsg.OffsetCommit, kmsg.LeaveGroup,
	}
	k := newTopic(t, 0, kfake.NumBrokers(1))
	var answered atomic.Int32
	k.fake.Control(func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.fake.KeepControl()
		if !slices.Contains(keys, kmsg.Key(request.Key())) {
			return nil, nil, false
		}
		answered.Add(1)
		response := request.ResponseKind()
		response.(kmsg.SetThrottleResponse).SetThrottle(int32(time.Hour.Milliseconds()))
		return response, nil, true
	})
	p := newReader(t, k.source()).client.pool
	for i, key := range keys {
		r := key.Request()
		r.SetVersion(min(r.MaxVersion(), 8))
		must(call[kmsg.Response](patient(t), p, k.brokers[0], r))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err := call[kmsg.Response](ctx, p, k.brokers[0], r)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) || int(answered.Load()) != i+1 {
			t.Fatalf("a second %s gave %v, and the broker has had %d requests; want it to wait, with %d", key.Name(), err, answered.Load(), i+1)
		}
	}
}

func TestTheListedBrokerIsOnlyForTheFirstConnection(t *testing.T) {
	k := newTopic(t, 1)
	check(k.fake.MoveTopicPartition(k.name, 0, 0))
	k.send(0, row(0))
	source := k.group()
	source.Brokers = k.brokers[:1]
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(1)
	check(k.fake.RemoveNode(0))
	k.brokers = k.fake.ListenAddrs()
	k.client = k.connect()
	k.send(0, row(1))
	s.awaitOffsets(2)
	eventually(t, "the commit", func() bool { return k.committed() == 2 }, func() any { return s.status() })
}

func TestABrokerThatNeverAnswersDoesNotHoldUpMetadata(t *testing.T) {
	t.Parallel()
	silent := must(net.Listen("tcp", "127.0.0.1:0"))
	defer silent.Close()
	k := newTopicAt(t, nil, 3)
	source := k.source()
	source.Brokers = []string{silent.Addr().String(), k.brokers[0]}
	// With a deadline, the request to the first broker has no timeout of its own.
	if count, err := newReader(t, source).client.partitionCount(patient(t), k.name); count != 3 || err != nil {
		t.Errorf("got %d, %v; want 3 partitions", count, err)
	}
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
	k := newTopic(t, 1)
	var faults []*kfake.FaultHandle
	inject := func(codes []*kerr.Error, keys ...kmsg.Key) {
		for _, key := range keys {
			for _, code := range codes {
				faults = append(faults, k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: code}))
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
	s.start(k.group())
	for x := range int64(3) {
		k.send(0, row(x))
		s.awaitOffsets(x + 1)
		eventually(t, "the commit", func() bool {
			return k.fake.GroupInfo(k.group().Group).Commits[k.name][0].Offset == x+1
		}, func() any { return s.status() })
		check(k.fake.MoveTopicPartition(k.name, 0, (k.fake.LeaderFor(k.name, 0)+1)%3))
		k.fake.RehashCoordinators()
	}
	for _, fault := range faults {
		check(fault.Wait(patient(t), 1))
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
		k := newTopic(t, 1)
		refusing := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.JoinGroup}, Err: code, Count: -1})
		s := newServer(t, plainTable)
		s.options.timing.grace = time.Hour
		s.start(k.group()).awaitState(retrying, want)
		refusing.Remove()
		s.awaitOffsets(0)
	}
}
