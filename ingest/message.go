package ingest

import (
	"hash/crc32"

	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/internal/elem"
)

// message advances a partition's position to offset+1. It is a Kafka record, or a jump over offsets that give none.
type message struct {
	offset    int64
	time      int64 // as its fingerprint has it
	timestamp int64 // the producer's or the broker's, in Unix milliseconds
	epoch     int32 // of the leader that wrote its batch
	size      int   // of the whole value
	key       []byte
	value     []byte // only the first fingerprintBytes, if the record is hidden or too large

	headers []protocol.Header
	hidden  bool     // it holds no rows: a transaction marker, an aborted record or a jump
	jump    *jump    // nil for a record
	lineage *lineage // of the position after it; shared with other messages
	readErr error    // why the record's headers, or the records that the jump passes, cannot be read
}

// jump moves the position without a record: to where reading starts, or past offsets that were compacted, deleted,
// unreadable or read by another server. As a message, it is committed in order with the records around it.
type jump struct {
	last       fingerprint // of the last record before the new position
	gap        bool        // it passes records that this server will never see
	lost       int64       // offsets that retention deleted before they were read
	unreadable int64       // records of a batch that could not be parsed
	compacted  int64       // offsets whose records compaction removed; they are not lost
	truncated  int64       // offsets that were read and that an unclean election then removed; the jump goes back over them
}

func jumpTo(next int64, j jump) message { return message{offset: next - 1, hidden: true, jump: &j} }

// jumpToPosition returns a jump whose after is to.
func jumpToPosition(to position, j jump) message {
	j.last = to.Last
	m := jumpTo(to.Next, j)
	m.lineage = &to.lineage
	return m
}

// after returns the position that follows the message.
func (m *message) after() position {
	at := position{Next: m.offset + 1, Last: m.fingerprint()}
	if m.lineage != nil {
		at.lineage = *m.lineage
	}
	return at
}

// fingerprint identifies a record. If its offset later holds a different one, the topic has been replaced.
type fingerprint struct {
	Offset int64  `json:"offset"` // -1: no record is known
	Sum    uint32 `json:"sum"`
}

var noFingerprint = fingerprint{Offset: -1}

// fingerprintBytes is how much of a value its fingerprint covers.
const fingerprintBytes = 64 << 10

func (m *message) fingerprint() fingerprint {
	if m.jump != nil {
		return m.jump.last
	}
	head := elem.Bytes([]int64{m.time, int64(m.size)})
	sum := crc32.Update(crc32.Checksum(head, castagnoli), castagnoli, m.key)
	return fingerprint{Offset: m.offset, Sum: crc32.Update(sum, castagnoli, m.value[:min(m.size, fingerprintBytes)])}
}
