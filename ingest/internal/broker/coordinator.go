package broker

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/consumer"
	"github.com/segmentio/kafka-go/protocol/findcoordinator"
	"github.com/segmentio/kafka-go/protocol/heartbeat"
	"github.com/segmentio/kafka-go/protocol/joingroup"
	"github.com/segmentio/kafka-go/protocol/leavegroup"
	"github.com/segmentio/kafka-go/protocol/offsetcommit"
	"github.com/segmentio/kafka-go/protocol/offsetfetch"
	"github.com/segmentio/kafka-go/protocol/syncgroup"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	protocolType = "consumer" // so that Kafka's own tools show the group's members and lag
	leaveTimeout = 5 * time.Second
	// rebalanceTimeout is how long the coordinator waits for members to hand their partitions back and join again.
	rebalanceTimeout = time.Minute
)

// Member makes the requests of one member of a Kafka consumer group. Join, Leave and DropInstanceID must run alone.
//
// It stands in for kafka-go's ConsumerGroup, which stops its heartbeats during a handoff, cannot be cancelled while
// joining, and commits no metadata.
type Member struct {
	client     *Client
	group      string
	instanceID string
	session    time.Duration
	id         string
	generation int32
}

// Assignment is a member's share of the topic in one generation.
type Assignment struct {
	Partitions []int32
	UserData   []byte // from the group's leader
}

// Assigner divides count partitions among the members. It takes their user data, and returns their shares, by member id.
type Assigner func(count int32, members map[string][]byte) map[string]Assignment

// GroupOffset is what a Kafka group keeps for a partition.
type GroupOffset struct {
	Next     int64 // negative if it has none
	Metadata string
}

// NewMember returns a member that has yet to join. It is static (KIP-345) unless instanceID is "".
// The coordinator drops it after a session with no heartbeat. A client serves only one group.
func (c *Client) NewMember(group, instanceID string, session time.Duration) *Member {
	return &Member{client: c, group: group, instanceID: instanceID, session: session}
}

// DropInstanceID has the member join next as a new one that is not static.
func (m *Member) DropInstanceID() { m.id, m.instanceID = "", "" }

// askCoordinator sends a request to the coordinator, and returns the response with the error of its code.
// After any error but the news of a rebalance, the next request looks for the coordinator again.
func askCoordinator[Response kmsg.Response](ctx context.Context, m *Member, r request, code func(Response) int16) (response Response, _ error) {
	address, err := m.client.findCoordinator(ctx, m.group)
	if err != nil {
		return response, err
	}
	if response, err = call[Response](ctx, m.client.pool, address, r); err == nil {
		err = kafkaError(code(response))
	}
	if err != nil && !errors.Is(err, context.Canceled) && !GenerationOver(err) && !errors.Is(err, kafka.MemberIDRequired) {
		m.client.coordinator.Store(nil)
	}
	return response, err
}

func (c *Client) findCoordinator(ctx context.Context, group string) (string, error) {
	if known := c.coordinator.Load(); known != nil {
		return *known, nil
	}
	found, _, err := askAny[*kmsg.FindCoordinatorResponse](ctx, c.pool, c.addresses(c.cluster.Load(), false), func() request {
		return &findcoordinator.Request{Key: group}
	})
	if err != nil {
		return "", err
	}
	if err := kafkaError(found.ErrorCode); err != nil {
		return "", err
	}
	address := hostPort(found.Host, found.Port)
	c.coordinator.Store(&address)
	return address, nil
}

// protocolName names the topic, so that the coordinator refuses a member that reads another.
func (m *Member) protocolName() string { return "replayring/" + m.client.topic }

// Join waits for the rebalance to end, and returns the member's share. userData goes to the group's leader.
// If this member is made the leader, it calls assign.
func (m *Member) Join(ctx context.Context, userData []byte, assign Assigner) (own Assignment, err error) {
	defer func() {
		if errors.Is(err, kafka.UnknownMemberId) {
			m.id = ""
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, rebalanceTimeout+requestTimeout)
	defer cancel()
	subscription, err := protocol.Marshal(0, consumer.Subscription{Topics: []string{m.client.topic}, UserData: userData})
	if err != nil {
		return own, err
	}
	joined, err := askCoordinator(ctx, m, &joingroup.Request{
		GroupID:            m.group,
		MemberID:           m.id,
		GroupInstanceID:    m.instanceID,
		SessionTimeoutMS:   int32(m.session.Milliseconds()),
		RebalanceTimeoutMS: int32(rebalanceTimeout.Milliseconds()),
		ProtocolType:       protocolType,
		Protocols:          []joingroup.RequestProtocol{{Name: m.protocolName(), Metadata: subscription}},
	}, func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	if joined != nil && joined.MemberID != "" {
		m.id = joined.MemberID
	}
	if err != nil {
		return own, err
	}
	m.generation = joined.Generation
	var assignments []syncgroup.RequestAssignment
	if joined.LeaderID == m.id {
		if assignments, err = m.shareOut(ctx, joined.Members, assign); err != nil {
			return own, err
		}
	}
	return m.syncGroup(ctx, assignments)
}

// shareOut divides the topic's partitions among the members. Only the one that the coordinator made leader calls it.
func (m *Member) shareOut(ctx context.Context, members []kmsg.JoinGroupResponseMember, assign Assigner) (assignments []syncgroup.RequestAssignment, err error) {
	count, err := m.client.FreshPartitionCount(ctx)
	if err != nil {
		return nil, err
	}
	all := map[string][]byte{}
	for _, other := range members {
		var subscription consumer.Subscription
		if err := protocol.Unmarshal(other.ProtocolMetadata, 0, &subscription); err != nil {
			return nil, err
		}
		all[other.MemberID] = subscription.UserData
	}
	for id, a := range assign(count, all) {
		share, err := protocol.Marshal(0, consumer.Assignment{
			AssignedPartitions: []consumer.TopicPartition{{Topic: m.client.topic, Partitions: a.Partitions}},
			UserData:           a.UserData,
		})
		if err != nil {
			return nil, err
		}
		assignments = append(assignments, syncgroup.RequestAssignment{MemberID: id, Assignment: share})
	}
	return assignments, nil
}

// syncGroup sends the assignments, which only the leader has, and returns this member's.
func (m *Member) syncGroup(ctx context.Context, assignments []syncgroup.RequestAssignment) (own Assignment, err error) {
	synced, err := askCoordinator(ctx, m, &syncgroup.Request{
		GroupID: m.group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID,
		ProtocolType: protocolType, ProtocolName: m.protocolName(), Assignments: assignments,
	}, func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if err != nil {
		return own, err
	}
	var share consumer.Assignment
	err = protocol.Unmarshal(synced.MemberAssignment, 0, &share)
	for _, topic := range share.AssignedPartitions {
		own.Partitions = append(own.Partitions, topic.Partitions...)
	}
	own.UserData = share.UserData
	return own, err
}

// Heartbeat renews the session. GenerationOver tells from its error whether to join again.
func (m *Member) Heartbeat(ctx context.Context) error {
	request := &heartbeat.Request{GroupID: m.group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID}
	_, err := askCoordinator(ctx, m, request, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
	return err
}

// Leave tells the coordinator, so that the other members need not wait for this one's session to time out.
// A static member is in the Kafka group from its first request to join, and may leave before it has an id.
func (m *Member) Leave() error {
	if m.id == "" && (m.instanceID == "" || m.client.coordinator.Load() == nil) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	request := &leavegroup.Request{GroupID: m.group, Members: []leavegroup.RequestMember{{MemberID: m.id, GroupInstanceID: m.instanceID}}}
	var err error
	for range 2 { // the first attempt may only find out that the coordinator has moved
		if _, err = askCoordinator(ctx, m, request, func(r *kmsg.LeaveGroupResponse) int16 { return r.ErrorCode }); err == nil || Fenced(err) {
			return nil
		}
	}
	return err
}

// FetchOffsets returns an item for each of the partitions, even one for which the Kafka group has no offset.
func (m *Member) FetchOffsets(ctx context.Context, own []int32) (map[int32]GroupOffset, error) {
	offsets := map[int32]GroupOffset{}
	if len(own) == 0 {
		return offsets, nil
	}
	response, err := askCoordinator(ctx, m, &offsetfetch.Request{
		GroupID: m.group, Topics: []offsetfetch.RequestTopic{{Name: m.client.topic, PartitionIndexes: own}},
	}, func(r *kmsg.OffsetFetchResponse) int16 {
		code := r.ErrorCode
		for _, topic := range r.Topics {
			for _, p := range topic.Partitions {
				code = cmp.Or(code, p.ErrorCode)
			}
		}
		return code
	})
	if err != nil {
		return nil, err
	}
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			offsets[p.Partition] = GroupOffset{p.Offset, *cmp.Or(p.Metadata, new(""))}
		}
	}
	if len(offsets) != len(own) {
		return nil, errNoAnswer
	}
	return offsets, nil
}

// CommitOffsets stores offsets in the Kafka group, which refuses those of a past generation.
func (m *Member) CommitOffsets(ctx context.Context, offsets map[int32]GroupOffset) error {
	topic := offsetcommit.RequestTopic{Name: m.client.topic}
	for id, offset := range offsets {
		topic.Partitions = append(topic.Partitions, offsetcommit.RequestPartition{
			PartitionIndex: id, CommittedOffset: offset.Next, CommittedLeaderEpoch: -1, CommittedMetadata: offset.Metadata,
		})
	}
	_, err := askCoordinator(ctx, m, &offsetcommit.Request{
		GroupID: m.group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID, RetentionTimeMs: -1,
		Topics: []offsetcommit.RequestTopic{topic},
	}, func(r *kmsg.OffsetCommitResponse) (code int16) {
		for _, topic := range r.Topics {
			for _, p := range topic.Partitions {
				code = cmp.Or(code, p.ErrorCode)
			}
		}
		return code
	})
	return err
}
