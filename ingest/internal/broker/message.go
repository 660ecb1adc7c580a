package broker

import (
	"hash/crc32"

	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/internal/elem"
)

// Message advances a partition's position to Offset+1. It is a Kafka record, or a jump over offsets that give none.
type Message struct {
	Offset    int64
	time      int64 // as its fingerprint has it
	Timestamp int64 // the producer's or the broker's, in Unix milliseconds
	epoch     int32 // of the leader that wrote its batch
	Size      int   // of the whole value
	Key       []byte
	Value     []byte // only the first fingerprintBytes, if the record is hidden or too large

	Headers []protocol.Header
	Hidden  bool     // it holds no rows: a transaction marker, an aborted record or a jump
	Jump    *Jump    // nil for a record
	lineage *lineage // of the position after it; shared with other messages
	ReadErr error    // why the record's headers, or the records that the jump passes, cannot be read
}

// Jump moves the position without a record: to where reading starts, or past offsets that were compacted, deleted,
// unreadable or read by another server. As a message, it is committed in order with the records around it.
type Jump struct {
	last       Fingerprint // of the last record before the new position
	Gap        bool        // it passes records that this server will never see
	Lost       int64       // offsets that retention deleted before they were read
	Unreadable int64       // records of a batch that could not be parsed
	Compacted  int64       // offsets whose records compaction removed; they are not lost
	Truncated  int64       // offsets that were read and that an unclean election then removed; the jump goes back over them
}

func jumpTo(next int64, j Jump) Message { return Message{Offset: next - 1, Hidden: true, Jump: &j} }

// JumpToPosition returns a jump whose After is to.
func JumpToPosition(to Position, j Jump) Message {
	j.last = to.Last
	m := jumpTo(to.Next, j)
	m.lineage = &to.lineage
	return m
}

// After returns the position that follows the message.
func (m *Message) After() Position {
	at := Position{Next: m.Offset + 1, Last: m.fingerprint()}
	if m.lineage != nil {
		at.lineage = *m.lineage
	}
	return at
}

// Fingerprint identifies a record. If its offset later holds a different one, the topic has been replaced.
type Fingerprint struct {
	Offset int64  `json:"offset"` // -1: no record is known
	Sum    uint32 `json:"sum"`
}

// NoFingerprint says that no record before a position is known.
var NoFingerprint = Fingerprint{Offset: -1}

// fingerprintBytes is how much of a value its fingerprint covers.
const fingerprintBytes = 64 << 10

func (m *Message) fingerprint() Fingerprint {
	if m.Jump != nil {
		return m.Jump.last
	}
	head := elem.Bytes([]int64{m.time, int64(m.Size)})
	sum := crc32.Update(crc32.Checksum(head, castagnoli), castagnoli, m.Key)
	return Fingerprint{Offset: m.Offset, Sum: crc32.Update(sum, castagnoli, m.Value[:min(m.Size, fingerprintBytes)])}
}
