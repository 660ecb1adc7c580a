package broker

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestAThrottleHoldsBackRequestsOfItsKindOnly(t *testing.T) {
	keys := []kmsg.Key{
		kmsg.Metadata, kmsg.Fetch, kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch, kmsg.Produce, kmsg.FindCoordinator,
		kmsg.JoinGroup, kmsg.SyncGroup, kmsg.Heartbeat, kmsg.OffsetFetch, kmsg.OffsetCommit, kmsg.LeaveGroup,
	}
	k := NewTopic(t, 0, kfake.NumBrokers(1))
	var answered atomic.Int32
	k.Fake.Control(func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.Fake.KeepControl()
		if !slices.Contains(keys, kmsg.Key(request.Key())) {
			return nil, nil, false
		}
		answered.Add(1)
		response := request.ResponseKind()
		response.(kmsg.SetThrottleResponse).SetThrottle(int32(time.Hour.Milliseconds()))
		return response, nil, true
	})
	p := openClient(t, configOf(k)).pool
	for i, key := range keys {
		r := key.Request()
		r.SetVersion(min(r.MaxVersion(), 8))
		Must(call[kmsg.Response](Patient(t), p, k.Brokers[0], r))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err := call[kmsg.Response](ctx, p, k.Brokers[0], r)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) || int(answered.Load()) != i+1 {
			t.Fatalf("a second %s gave %v, and the broker has had %d requests; want it to wait, with %d", key.Name(), err, answered.Load(), i+1)
		}
	}
}

func TestABrokerThatNeverAnswersDoesNotHoldUpMetadata(t *testing.T) {
	t.Parallel()
	silent := Must(net.Listen("tcp", "127.0.0.1:0"))
	defer silent.Close()
	k := NewTopicAt(t, nil, 3)
	config := configOf(k)
	config.Brokers = []string{silent.Addr().String(), k.Brokers[0]}
	// With a deadline, the request to the first broker has no timeout of its own.
	if count, err := openClient(t, config).PartitionCount(Patient(t), k.Name); count != 3 || err != nil {
		t.Errorf("got %d, %v; want 3 partitions", count, err)
	}
}
