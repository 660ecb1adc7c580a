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
// A server with a data directory is a static member (KIP-345). If it is killed and comes back within its session, it
// gets its partitions back with no rebalance, so the other members never stop.
//
// The member makes the requests itself, because kafka-go's ConsumerGroup stops its heartbeats during a handoff,
// cannot be cancelled while joining, and commits no metadata.
type kafkaMember struct {
	*source
	id            string
	generation    int32
	hasTwin       bool                       // another server has joined under the same instanceID
	assignedCount int32                      // how many partitions the leader shared out in this generation, or 0
	committed     map[int32]*committedOffset // this member's partitions, with the Kafka group's offset for each
}

// instanceID is the name of a static member, or "" for any other.
func (m *kafkaMember) instanceID() string {
	if !m.options.HasDataDir || m.hasTwin {
		return ""
	}
	return fmt.Sprintf("replayring-%s-%016x", m.name, m.serverID)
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
		} else if errors.Is(err, kafka.UnknownMemberId) {
			m.id = ""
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
		case !generationOver(err) && failures.serious(err, m.options.timing.grace):
			m.report(fmt.Errorf("joining group %q: %w", m.config.Group, err))
			m.setState(retrying)
			fallthrough
		default:
			retry.wait(ctx)
		}
	}
}

// yieldToTwin gives up static membership. If both servers insisted on their name, each would keep fencing the other.
func (m *kafkaMember) yieldToTwin() {
	m.report(fmt.Errorf("another server has joined group %q as %q, so the two were started from copies of one data directory, "+
		"and both hold its rows. This one goes on without static membership", m.config.Group, m.instanceID()))
	m.id, m.hasTwin = "", true
}

// fenced reports whether the Kafka group goes on without this member.
func fenced(err error) bool {
	return errors.Is(err, kafka.UnknownMemberId) || errors.Is(err, kafka.IllegalGeneration) || errors.Is(err, kafka.FencedInstanceID)
}

// generationOver reports whether the member must join again.
func generationOver(err error) bool { return fenced(err) || errors.Is(err, kafka.RebalanceInProgress) }

// topicResized reports whether the partition count has changed since the partitions were assigned. The coordinator
// does not watch for that, so the leader starts the rebalance by joining again. Every member watches, because a static
// member that has restarted is not told that it is the leader.
func (m *kafkaMember) topicResized(ctx context.Context) bool {
	count, err := m.client.partitionCount(ctx, m.config.Topic)
	if err != nil || m.assignedCount == 0 || count == m.assignedCount {
		return false
	}
	count, err = m.freshPartitionCount(ctx) // the leader's metadata may have been newer than ours
	return err == nil && count != m.assignedCount
}

func (m *kafkaMember) freshPartitionCount(ctx context.Context) (int32, error) {
	topic, err := m.client.describe(ctx, time.Now()).topic(m.config.Topic)
	return int32(len(topic.Partitions)), err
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
		switch err := m.heartbeat(ctx); {
		case err == nil:
			failures = outage{}
			timer.Reset(timeout - time.Since(sent))
		case generationOver(err):
			end()
		case ctx.Err() == nil && failures.serious(err, m.options.timing.grace):
			m.report(fmt.Errorf("heartbeat to group %q: %w", m.config.Group, err))
		}
	}
}
