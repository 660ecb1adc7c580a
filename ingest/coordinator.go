package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

	"github.com/replayring/replayring/internal/elem"
)

// This file has a member's requests to the Kafka group's coordinator.

const (
	protocolType = "consumer" // so that Kafka's own tools show the group's members and lag
	leaveTimeout = 5 * time.Second
)

// askCoordinator sends a request to the coordinator, and returns the response with the error of its code.
// After any error but the news of a rebalance, the next request looks for the coordinator again.
func askCoordinator[Response kmsg.Response](ctx context.Context, m *kafkaMember, r request, code func(Response) int16) (response Response, _ error) {
	address, err := m.client.findCoordinator(ctx, m.config.Group)
	if err != nil {
		return response, err
	}
	if response, err = call[Response](ctx, m.client.pool, address, r); err == nil {
		err = kafkaError(code(response))
	}
	if err != nil && !errors.Is(err, context.Canceled) && !generationOver(err) && !errors.Is(err, kafka.MemberIDRequired) {
		m.client.coordinator.Store(nil)
	}
	return response, err
}

func (c *client) findCoordinator(ctx context.Context, group string) (string, error) {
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
func (m *kafkaMember) protocolName() string { return "replayring/" + m.config.Topic }

// join waits for the rebalance to end, and returns the partitions that the member was assigned.
func (m *kafkaMember) join(ctx context.Context) ([]int32, error) {
	ctx, cancel := context.WithTimeout(ctx, rebalanceTimeout+requestTimeout)
	defer cancel()
	subscription, err := protocol.Marshal(0, consumer.Subscription{Topics: []string{m.config.Topic}, UserData: m.storedOffsets().encode()})
	if err != nil {
		return nil, err
	}
	joined, err := askCoordinator(ctx, m, &joingroup.Request{
		GroupID:            m.config.Group,
		MemberID:           m.id,
		GroupInstanceID:    m.instanceID(),
		SessionTimeoutMS:   int32(m.options.timing.session.Milliseconds()),
		RebalanceTimeoutMS: int32(rebalanceTimeout.Milliseconds()),
		ProtocolType:       protocolType,
		Protocols:          []joingroup.RequestProtocol{{Name: m.protocolName(), Metadata: subscription}},
	}, func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	if joined != nil && joined.MemberID != "" {
		m.id = joined.MemberID
	}
	if err != nil {
		return nil, err
	}
	m.generation = joined.Generation
	var assignments []syncgroup.RequestAssignment
	if joined.LeaderID == m.id {
		if assignments, err = m.assign(ctx, joined.Members); err != nil {
			return nil, err
		}
	}
	return m.syncGroup(ctx, assignments)
}

// assign divides the topic's partitions among the members. Only the one that the coordinator made leader calls it.
func (m *kafkaMember) assign(ctx context.Context, members []kmsg.JoinGroupResponseMember) (assignments []syncgroup.RequestAssignment, err error) {
	count, err := m.freshPartitionCount(ctx)
	if err != nil {
		return nil, err
	}
	all := map[string]storedOffsets{}
	for _, other := range members {
		var subscription consumer.Subscription
		if err := protocol.Unmarshal(other.ProtocolMetadata, 0, &subscription); err != nil {
			return nil, err
		}
		all[other.MemberID] = decodeStoredOffsets(subscription.UserData)
	}
	for id, partitions := range assignPartitions(count, all) {
		share, err := protocol.Marshal(0, consumer.Assignment{
			AssignedPartitions: []consumer.TopicPartition{{Topic: m.config.Topic, Partitions: partitions}},
			UserData:           elem.Bytes([]int64{int64(count)}),
		})
		if err != nil {
			return nil, err
		}
		assignments = append(assignments, syncgroup.RequestAssignment{MemberID: id, Assignment: share})
	}
	return assignments, nil
}

// syncGroup sends the assignments, which only the leader has, and returns this member's partitions.
func (m *kafkaMember) syncGroup(ctx context.Context, assignments []syncgroup.RequestAssignment) (own []int32, err error) {
	synced, err := askCoordinator(ctx, m, &syncgroup.Request{
		GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID(),
		ProtocolType: protocolType, ProtocolName: m.protocolName(), Assignments: assignments,
	}, func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if err != nil {
		return nil, err
	}
	var share consumer.Assignment
	err = protocol.Unmarshal(synced.MemberAssignment, 0, &share)
	for _, topic := range share.AssignedPartitions {
		own = append(own, topic.Partitions...)
	}
	m.assignedCount = 0
	if numbers := unpack(share.UserData); len(numbers) > 0 {
		m.assignedCount = int32(numbers[0])
	}
	return own, err
}

func (m *kafkaMember) heartbeat(ctx context.Context) error {
	request := &heartbeat.Request{GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID()}
	_, err := askCoordinator(ctx, m, request, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
	return err
}

// leave tells the coordinator, so that the other members need not wait for this one's session to time out.
// A static member is in the Kafka group from its first request to join, and may leave before it has an id.
func (m *kafkaMember) leave() {
	if m.id == "" && (m.instanceID() == "" || m.client.coordinator.Load() == nil) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	request := &leavegroup.Request{GroupID: m.config.Group, Members: []leavegroup.RequestMember{{MemberID: m.id, GroupInstanceID: m.instanceID()}}}
	var err error
	for range 2 { // the first attempt may only find out that the coordinator has moved
		if _, err = askCoordinator(ctx, m, request, func(r *kmsg.LeaveGroupResponse) int16 { return r.ErrorCode }); err == nil || fenced(err) {
			return
		}
	}
	m.report(fmt.Errorf("leaving group %q: %w", m.config.Group, err))
}

// fetchOffsets returns an item for each of the partitions, even one for which the Kafka group has no offset.
func (m *kafkaMember) fetchOffsets(ctx context.Context, own []int32) (map[int32]*committedOffset, error) {
	offsets := map[int32]*committedOffset{}
	if len(own) == 0 {
		return offsets, nil
	}
	response, err := askCoordinator(ctx, m, &offsetfetch.Request{
		GroupID: m.config.Group, Topics: []offsetfetch.RequestTopic{{Name: m.config.Topic, PartitionIndexes: own}},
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
			offsets[p.Partition] = decodeCommittedOffset(p.Offset, *cmp.Or(p.Metadata, new("")))
		}
	}
	if len(offsets) != len(own) {
		return nil, errNoAnswer
	}
	return offsets, nil
}

func (m *kafkaMember) commitOffsets(ctx context.Context, offsets map[int32]*committedOffset) error {
	topic := offsetcommit.RequestTopic{Name: m.config.Topic}
	for id, offset := range offsets {
		topic.Partitions = append(topic.Partitions, offsetcommit.RequestPartition{
			PartitionIndex: id, CommittedOffset: offset.Next, CommittedLeaderEpoch: -1, CommittedMetadata: offset.metadata(),
		})
	}
	_, err := askCoordinator(ctx, m, &offsetcommit.Request{
		GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id, GroupInstanceID: m.instanceID(), RetentionTimeMs: -1,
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
