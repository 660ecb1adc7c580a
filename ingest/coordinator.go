package ingest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/consumer"
	"github.com/segmentio/kafka-go/protocol/heartbeat"
	"github.com/segmentio/kafka-go/protocol/joingroup"
	"github.com/segmentio/kafka-go/protocol/leavegroup"
	"github.com/segmentio/kafka-go/protocol/offsetcommit"
	"github.com/segmentio/kafka-go/protocol/offsetfetch"
	"github.com/segmentio/kafka-go/protocol/syncgroup"
)

// This file has a member's requests to the Kafka group's coordinator.

const (
	protocolType = "consumer" // so that Kafka's own tools show the group's members and lag
	leaveTimeout = 2 * time.Second
)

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
	joined, err := call[*joingroup.Response](ctx, m.client, &joingroup.Request{
		GroupID:            m.config.Group,
		MemberID:           m.id,
		SessionTimeoutMS:   int32(m.options.timing.session.Milliseconds()),
		RebalanceTimeoutMS: int32(rebalanceTimeout.Milliseconds()),
		ProtocolType:       protocolType,
		Protocols:          []joingroup.RequestProtocol{{Name: m.protocolName(), Metadata: subscription}},
	})
	if err != nil {
		return nil, err
	}
	if joined.MemberID != "" {
		m.id = joined.MemberID
	}
	if err := kafkaError(joined.ErrorCode); errors.Is(err, kafka.InconsistentGroupProtocol) {
		return nil, fmt.Errorf("the group is in use for another topic or by another program: %w", err)
	} else if err != nil {
		return nil, err
	}
	m.generation, m.assignedCount = joined.GenerationID, 0
	var assignments []syncgroup.RequestAssignment
	if joined.LeaderID == m.id {
		if assignments, err = m.assign(ctx, joined.Members); err != nil {
			return nil, err
		}
	}
	return m.syncGroup(ctx, assignments)
}

// assign divides the topic's partitions among the members. Only the one that the coordinator made leader calls it.
func (m *kafkaMember) assign(ctx context.Context, members []joingroup.ResponseMember) (assignments []syncgroup.RequestAssignment, err error) {
	if m.assignedCount, err = m.client.partitionCount(ctx, m.config.Topic); err != nil {
		return nil, err
	}
	all := map[string]storedOffsets{}
	for _, other := range members {
		var subscription consumer.Subscription
		if err := protocol.Unmarshal(other.Metadata, 0, &subscription); err != nil {
			return nil, err
		}
		all[other.MemberID] = decodeStoredOffsets(subscription.UserData)
	}
	for id, partitions := range assignPartitions(m.assignedCount, all) {
		share, err := protocol.Marshal(0, consumer.Assignment{
			AssignedPartitions: []consumer.TopicPartition{{Topic: m.config.Topic, Partitions: partitions}},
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
	synced, err := call[*syncgroup.Response](ctx, m.client, &syncgroup.Request{
		GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id,
		ProtocolType: protocolType, ProtocolName: m.protocolName(), Assignments: assignments,
	})
	if err != nil {
		return nil, err
	}
	if err := kafkaError(synced.ErrorCode); err != nil {
		return nil, err
	}
	var share consumer.Assignment
	err = protocol.Unmarshal(synced.Assignments, 0, &share)
	for _, topic := range share.AssignedPartitions {
		own = append(own, topic.Partitions...)
	}
	return own, err
}

// heartbeatV0 works around two faults in kafka-go. It reads later versions' replies with their two fields swapped,
// and so misses every error. And it routes a request to the coordinator only if that has a Group method.
type heartbeatV0 struct{ *heartbeat.Request }

func (h heartbeatV0) Group() string                         { return h.GroupID }
func (heartbeatV0) Required(map[protocol.ApiKey]int16) bool { return true }
func (h heartbeatV0) RawExchange(rw io.ReadWriter) (protocol.Message, error) {
	return protocol.RoundTrip(rw, 0, 0, clientID, h.Request)
}

func (m *kafkaMember) heartbeat(ctx context.Context) error {
	request := &heartbeat.Request{GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id}
	response, err := call[*heartbeat.Response](ctx, m.client, heartbeatV0{request})
	if err != nil {
		return err
	}
	return kafkaError(response.ErrorCode)
}

// leave tells the coordinator, so that the other members need not wait for this one's session to time out.
func (m *kafkaMember) leave() {
	if m.id == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	request := &leavegroup.Request{GroupID: m.config.Group, Members: []leavegroup.RequestMember{{MemberID: m.id}}}
	if _, err := call[*leavegroup.Response](ctx, m.client, request); err != nil {
		m.report(fmt.Errorf("leaving group %q: %w", m.config.Group, err))
	}
}

// fetchOffsets returns an item for each of the partitions, even one for which the Kafka group has no offset.
func (m *kafkaMember) fetchOffsets(ctx context.Context, own []int32) (map[int32]*committedOffset, error) {
	offsets := map[int32]*committedOffset{}
	if len(own) == 0 {
		return offsets, nil
	}
	response, err := call[*offsetfetch.Response](ctx, m.client, &offsetfetch.Request{
		GroupID: m.config.Group, Topics: []offsetfetch.RequestTopic{{Name: m.config.Topic, PartitionIndexes: own}},
	})
	if err != nil {
		return nil, err
	}
	codes := []int16{response.ErrorCode}
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			codes, offsets[p.PartitionIndex] = append(codes, p.ErrorCode), decodeCommittedOffset(p.CommittedOffset, p.Metadata)
		}
	}
	if err := kafkaError(codes...); err != nil || len(offsets) == len(own) {
		return offsets, err
	}
	return nil, errNoAnswer
}

func (m *kafkaMember) commitOffsets(ctx context.Context, offsets map[int32]*committedOffset) error {
	topic := offsetcommit.RequestTopic{Name: m.config.Topic}
	for id, offset := range offsets {
		topic.Partitions = append(topic.Partitions, offsetcommit.RequestPartition{
			PartitionIndex: id, CommittedOffset: offset.Next, CommittedLeaderEpoch: -1, CommittedMetadata: offset.metadata(),
		})
	}
	response, err := call[*offsetcommit.Response](ctx, m.client, &offsetcommit.Request{
		GroupID: m.config.Group, GenerationID: m.generation, MemberID: m.id, RetentionTimeMs: -1,
		Topics: []offsetcommit.RequestTopic{topic},
	})
	if err != nil {
		return err
	}
	var codes []int16
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			codes = append(codes, p.ErrorCode)
		}
	}
	return kafkaError(codes...)
}
