package ingest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
)

// timing holds a source's intervals and timeouts, which tests shorten.
type timing struct {
	watch     time.Duration // between checks for new partitions
	heartbeat time.Duration // between heartbeats
	commit    time.Duration // between commits of offsets
	session   time.Duration // without a heartbeat, before the coordinator drops a member
	handoff   time.Duration // for the last commit before partitions are given up
	grace     time.Duration // for which routine errors cause no warning
}

var defaultTiming = timing{
	watch: time.Second, heartbeat: time.Second, commit: time.Second, session: 30 * time.Second, handoff: 10 * time.Second,
	grace: 15 * time.Second, // Kafka takes 9 seconds to replace a leader that has died
}

// rebalanceTimeout is how long the coordinator waits for members to hand their partitions back and join again.
const rebalanceTimeout = time.Minute

// kafkaMember is a source's membership of a Kafka consumer group.
//
// The group goes through generations, each with a fixed assignment of partitions. When a server joins or leaves, the
// coordinator answers heartbeats with RebalanceInProgress, and starts the next generation once every member has joined
// again. Before joining, a member stops reading, syncs its journal and commits its offsets. That handoff lets each
// partition's next owner start exactly where the last one stopped. If it fails, the next owner starts at the last
// periodic commit, and the records since then are on both servers.
//
// The member makes the requests itself, because kafka-go's ConsumerGroup stops its heartbeats during a handoff,
// cannot be cancelled while joining, and commits no metadata.
type kafkaMember struct {
	*source
	id            string
	generation    int32
	assignedCount int32                      // how many partitions it assigned as the leader, or 0
	committed     map[int32]*committedOffset // this member's partitions, with the Kafka group's offset for each
}

// participate joins and serves one generation after another until ctx ends, and then leaves.
func (m *kafkaMember) participate(ctx context.Context) {
	defer m.leave()
	for retry := (backoff{}); ctx.Err() == nil; {
		if _, ok := m.awaitTopic(ctx); !ok {
			return
		}
		own, err := m.join(ctx)
		if err == nil {
			m.committed, err = m.fetchOffsets(ctx, own)
		} else if errors.Is(err, kafka.UnknownMemberId) {
			m.id = ""
		}
		switch {
		case ctx.Err() != nil:
		case err == nil:
			retry = backoff{}
			m.serve(ctx)
		case errors.Is(err, kafka.MemberIDRequired): // the coordinator has issued an id to join with
		case fenced(err) || errors.Is(err, kafka.RebalanceInProgress):
			retry.wait(ctx)
		default:
			m.report(fmt.Errorf("joining group %q: %w", m.config.Group, err))
			m.setState(retrying)
			retry.wait(ctx)
		}
	}
}

// fenced reports whether the Kafka group has started a generation without this member.
func fenced(err error) bool {
	return errors.Is(err, kafka.UnknownMemberId) || errors.Is(err, kafka.IllegalGeneration)
}

// topicResized reports whether this member is the leader and the partition count has changed since it assigned them.
// The coordinator does not watch for that, so the leader starts the rebalance by joining again.
func (m *kafkaMember) topicResized(ctx context.Context) bool {
	count, err := m.client.partitionCount(ctx, m.config.Topic)
	return err == nil && m.assignedCount > 0 && count != m.assignedCount
}

// sendHeartbeats runs until ctx ends. It calls end when the partitions must be given up: when the coordinator says so,
// or after half a session with no answer, which is well before the coordinator could give them to another member.
func (m *kafkaMember) sendHeartbeats(ctx context.Context, end func()) {
	timeout := m.options.timing.session / 2
	timer := time.AfterFunc(timeout, end)
	defer timer.Stop()
	for sleep(ctx, m.options.timing.heartbeat) {
		sent := time.Now()
		switch err := m.heartbeat(ctx); {
		case err == nil:
			timer.Reset(timeout - time.Since(sent))
		case fenced(err) || errors.Is(err, kafka.RebalanceInProgress):
			end()
		case ctx.Err() == nil:
			m.report(fmt.Errorf("heartbeat to group %q: %w", m.config.Group, err))
		}
	}
}
