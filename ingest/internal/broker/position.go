package broker

import (
	"encoding/base64"
	"fmt"
)

// Position is where to go on reading a partition, with what shows whether the log is still the one that was read.
type Position struct {
	Next int64       `json:"next"`
	Last Fingerprint `json:"last"` // of a record before Next
	lineage
}

// lineage says which log a position is in. A part is zero if the broker is too old to give it,
// or if the position was stored without it.
type lineage struct {
	TopicID     topicID   `json:"topic_id,omitzero"`
	LeaderEpoch epochSpan `json:"leader_epoch,omitzero"`
}

// Before reports whether q is further on in the partition than p. After an unclean election, that may be
// at a lower offset.
func (p Position) Before(q Position) bool {
	if a, b := p.LeaderEpoch, q.LeaderEpoch; a.known() && b.known() && a.Number != b.Number && p.TopicID == q.TopicID {
		return a.Number < b.Number
	}
	return p.Next < q.Next
}

// InOtherTopic reports whether the topic is known to have been made again between the two positions.
func (p Position) InOtherTopic(q Position) bool {
	return p.TopicID.known() && q.TopicID.known() && p.TopicID != q.TopicID
}

// ElsewhereInTopic returns a position at another offset, of which only the topic is known.
func (p Position) ElsewhereInTopic(next int64) Position {
	return Position{next, NoFingerprint, lineage{TopicID: p.TopicID}}
}

// topicID is new each time that a topic is created. Its text is the one that Kafka's tools show.
type topicID [16]byte

func (id topicID) known() bool { return id != topicID{} }

func (id topicID) String() string { return base64.RawURLEncoding.EncodeToString(id[:]) }

func (id topicID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

func (id *topicID) UnmarshalText(text []byte) error {
	data, err := base64.RawURLEncoding.AppendDecode(nil, text)
	if err != nil || len(data) != len(id) {
		return fmt.Errorf("topic id %q, want 16 bytes in base64", text)
	}
	*id = topicID(data)
	return nil
}

// noEpoch is the protocol's value for a leader epoch that is not known.
const noEpoch = -1

// epochSpan is the newest leader epoch that a reader has met. Kafka starts an epoch at each election, and stamps
// each batch with the epoch in which it was written.
type epochSpan struct {
	Number   int32 `json:"number"`
	Since    int64 `json:"since"`    // the records before this offset are from earlier epochs, or were not read
	Previous int32 `json:"previous"` // the last of those epochs, or noEpoch
}

// known is false for the zero value, since a real span's Previous is less than its Number.
func (e epochSpan) known() bool { return e.Previous < e.Number }

// startOfEpoch returns the span of a reader that starts at the offset.
func startOfEpoch(epoch int32, offset int64) epochSpan {
	if epoch < 0 {
		return epochSpan{}
	}
	return epochSpan{Number: epoch, Since: offset, Previous: noEpoch}
}

// including returns the span once the offsets from first to before next have been read, all written in the epoch.
func (e epochSpan) including(epoch int32, first, next int64) epochSpan {
	switch {
	case epoch < 0 || !e.known():
		return startOfEpoch(epoch, first)
	case epoch > e.Number:
		return epochSpan{Number: epoch, Since: first, Previous: e.Number}
	case epoch < e.Number: // reading started before the first record of the leader's own epoch
		return epochSpan{Number: e.Number, Since: next, Previous: epoch}
	}
	return e
}
