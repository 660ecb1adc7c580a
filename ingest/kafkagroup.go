package ingest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// kafkaMember is a source's membership of a Kafka consumer group.
//
// The group goes through generations, each with a fixed assignment of partitions. When a server joins or leaves, the
// coordinator answers heartbeats with RebalanceInProgress, and starts the next generation once every member has joined
// again. Before joining, a member stops reading, syncs its journal and commits its offsets. That handoff lets each
// partition's next owner start exactly where the last one stopped. If it fails, the next owner starts at the last
// periodic commit, and the records since then are on both servers.
//
// A server with a data directory is a static member (KIP-345). If it is killed and comes back within its session, it
// gets its partitions back with no rebalance, so the other members never stop.
type kafkaMember struct {
	*source
	requests      *broker.Member
	assignedCount int32                      // how many partitions the leader shared out in this generation, or 0
	committed     map[int32]*committedOffset // this member's partitions, with the Kafka group's offset for each
}

func newKafkaMember(s *source) *kafkaMember {
	return &kafkaMember{source: s, requests: s.client.NewMember(s.config.Group, s.instanceID(), s.options.timing.session)}
}

// instanceID is the source's name as a static member, or "" if it cannot be one.
func (s *source) instanceID() string {
	if !s.options.HasDataDir {
		return ""
	}
	return fmt.Sprintf("replayring-%s-%016x", s.name, s.serverID)
}

// participate joins and serves one generation after another until ctx ends, and then leaves.
func (m *kafkaMember) participate(ctx context.Context) {
	defer m.leave()
	var failures outage
	for retry := (backoff{}); ctx.Err() == nil; {
		if _, ok := m.awaitTopic(ctx); !ok {
			return
		}
		own, err := m.join(ctx)
		if err == nil {
			m.committed, err = m.fetchOffsets(ctx, own)
		}
		switch {
		case ctx.Err() != nil:
		case err == nil:
			retry, failures = backoff{}, outage{}
			m.serve(ctx)
		case errors.Is(err, kafka.MemberIDRequired): // the coordinator has issued an id to join with
		case errors.Is(err, kafka.FencedInstanceID):
			m.yieldToTwin()
			retry.wait(ctx)
		case !broker.GenerationOver(err) && failures.serious(err, m.options.timing.grace):
			m.report(fmt.Errorf("joining group %q: %w", m.config.Group, err))
			m.setState(retrying)
			fallthrough
		default:
			retry.wait(ctx)
		}
	}
}

// join waits for the rebalance to end, and returns the partitions that the member was assigned.
func (m *kafkaMember) join(ctx context.Context) ([]int32, error) {
	own, err := m.requests.Join(ctx, m.storedOffsets().encode(), assign)
	if err != nil {
		return nil, err
	}
	m.assignedCount = 0
	if numbers := unpack(own.UserData); len(numbers) > 0 {
		m.assignedCount = int32(numbers[0])
	}
	return own.Partitions, nil
}

func (m *kafkaMember) leave() {
	if err := m.requests.Leave(); err != nil {
		m.report(fmt.Errorf("leaving group %q: %w", m.config.Group, err))
	}
}

// fetchOffsets returns an item for each of the partitions, even one for which the Kafka group has no offset.
func (m *kafkaMember) fetchOffsets(ctx context.Context, partitions []int32) (map[int32]*committedOffset, error) {
	fetched, err := m.requests.FetchOffsets(ctx, partitions)
	if err != nil {
		return nil, err
	}
	offsets := map[int32]*committedOffset{}
	for id, offset := range fetched {
		offsets[id] = decodeCommittedOffset(offset.Next, offset.Metadata)
	}
	return offsets, nil
}

func (m *kafkaMember) commitOffsets(ctx context.Context, offsets map[int32]*committedOffset) error {
	encoded := map[int32]broker.GroupOffset{}
	for id, offset := range offsets {
		encoded[id] = broker.GroupOffset{Next: offset.Next, Metadata: offset.metadata()}
	}
	return m.requests.CommitOffsets(ctx, encoded)
}

// yieldToTwin gives up static membership. If both servers insisted on their name, each would keep fencing the other.
func (m *kafkaMember) yieldToTwin() {
	m.report(fmt.Errorf("another server has joined group %q as %q, so the two were started from copies of one data directory, "+
		"and both hold its rows. This one goes on without static membership", m.config.Group, m.instanceID()))
	m.requests.DropInstanceID()
	m.serverID = rand.Uint64() // or each would take the other's records for its own lost ones
}

// topicResized reports whether the partition count has changed since the partitions were assigned. The coordinator
// does not watch for that, so the leader starts the rebalance by joining again. Every member watches, because a static
// member that has restarted is not told that it is the leader.
func (m *kafkaMember) topicResized(ctx context.Context) bool {
	count, err := m.client.PartitionCount(ctx, m.config.Topic)
	if err != nil || m.assignedCount == 0 || count == m.assignedCount {
		return false
	}
	count, err = m.client.FreshPartitionCount(ctx) // the leader's metadata may have been newer than ours
	return err == nil && count != m.assignedCount
}

// sendHeartbeats runs until ctx ends. It calls end when the partitions must be given up: when the coordinator says so,
// or after half a session with no answer, which is well before the coordinator could give them to another member.
func (m *kafkaMember) sendHeartbeats(ctx context.Context, end func()) {
	timeout := m.options.timing.session / 2
	timer := time.AfterFunc(timeout, end)
	defer timer.Stop()
	var failures outage
	for sleep(ctx, m.options.timing.heartbeat) {
		sent := time.Now()
		switch err := m.requests.Heartbeat(ctx); {
		case err == nil:
			failures = outage{}
			timer.Reset(timeout - time.Since(sent))
		case broker.GenerationOver(err):
			end()
		case ctx.Err() == nil && failures.serious(err, m.options.timing.grace):
			m.report(fmt.Errorf("heartbeat to group %q: %w", m.config.Group, err))
		}
	}
}
