package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/segmentio/kafka-go"
)

// routineCodes are what a healthy cluster answers while a leader or a coordinator moves. A reader asks for new
// metadata after any error, and a member looks for its coordinator again, so no code needs its own handling for that.
var routineCodes = []kafka.Error{
	// The broker is not the leader, or not yet, or one side has not heard of an election or of a new topic.
	kafka.NotLeaderForPartition, kafka.LeaderNotAvailable, kafka.ReplicaNotAvailable, kafka.BrokerNotAvailable,
	kafka.FencedLeaderEpoch, kafka.UnknownLeaderEpoch, kafka.OffsetNotAvailable, kafka.ListenerNotFound,
	kafka.UnknownTopicOrPartition, kafka.UnknownTopicID, kafka.InconsistentTopicID,
	// A disk or a follower has failed, and the cluster will do without it.
	kafka.KafkaStorageError, kafka.NotEnoughReplicas, kafka.NotEnoughReplicasAfterAppend,
	kafka.RequestTimedOut, kafka.NetworkException,
	// The Kafka group is moving to another coordinator, or to its next generation.
	kafka.NotCoordinatorForGroup, kafka.GroupCoordinatorNotAvailable, kafka.GroupLoadInProgress, kafka.UnstableOffsetCommit,
	kafka.RebalanceInProgress, kafka.IllegalGeneration, kafka.UnknownMemberId, kafka.MemberIDRequired,
}

// remedies say what to do about the codes that need an operator.
var remedies = map[kafka.Error]string{
	kafka.TopicAuthorizationFailed:  "grant the source's principal Read on its topic, and Write on its dead_letter_topic",
	kafka.GroupAuthorizationFailed:  "grant the source's principal Read on its group",
	kafka.InconsistentGroupProtocol: "the group is in use for another topic or by another program",
	kafka.InvalidSessionTimeout:     "the brokers' group.min.session.timeout.ms and group.max.session.timeout.ms must allow 30 seconds",
	kafka.GroupMaxSizeReached:       "use fewer servers, or raise the brokers' group.max.size",
	kafka.OffsetMetadataTooLarge:    "the brokers' offset.metadata.max.bytes must be at least its default of 4096",
	kafka.InvalidCommitOffsetSize:   "raise max.message.bytes of the topic __consumer_offsets",
	kafka.ListenerNotFound:          "every broker needs a listener with the name of the one in brokers",
	kafka.IllegalSASLState:          "the listener may not use SASL: check brokers and sasl",
}

// kafkaError returns the error for the first of a response's error codes that is set, or nil.
func kafkaError(codes ...int16) error {
	code := kafka.Error(cmp.Or(codes...))
	if code == 0 {
		return nil
	}
	if remedy, ok := remedies[code]; ok {
		return fmt.Errorf("%w; %s", code, remedy)
	}
	return code
}

// notRoutine marks an error that would be routine elsewhere.
type notRoutine struct{ error }

func (e notRoutine) Unwrap() error { return e.error }

// IsRoutine reports whether err is expected to pass by itself, and so deserves no warning unless it persists.
func IsRoutine(err error) bool {
	if _, marked := errors.AsType[notRoutine](err); marked {
		return false
	}
	code, _ := errors.AsType[kafka.Error](err)
	return slices.Contains(routineCodes, code) || isConnectionLost(err)
}

// isConnectionLost reports whether a broker could not be reached, hung up or did not answer in time.
func isConnectionLost(err error) bool {
	_, network := errors.AsType[*net.OpError](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded)
}

// Fenced reports whether the Kafka group goes on without this member.
func Fenced(err error) bool {
	return errors.Is(err, kafka.UnknownMemberId) || errors.Is(err, kafka.IllegalGeneration) || errors.Is(err, kafka.FencedInstanceID)
}

// GenerationOver reports whether the member must join again.
func GenerationOver(err error) bool { return Fenced(err) || errors.Is(err, kafka.RebalanceInProgress) }
