package ingest

import (
	"encoding/base64"
	"strings"

	"github.com/replayring/replayring/internal/elem"
)

const (
	metadataPrefix = "replayring/1:"
	// maxCommittedWriters keeps a commit's metadata within the 4096 bytes that brokers allow by default.
	maxCommittedWriters = 120
)

// committedOffset is what a partition's owner commits to the Kafka group, for the next owner. Beside the offset, the
// commit's metadata carries the last record's fingerprint and the seqs of the most recent writers, so the next owner
// can notice a replaced topic and drop those writers' repeats.
type committedOffset struct {
	position
	writers writers
}

// offsetToCommit returns the partition's position, or nil if that is not past the offset already committed.
func (p *partition) offsetToCommit(committed int64) *committedOffset {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.at.Next <= committed {
		return nil
	}
	c := &committedOffset{position: p.at, writers: writers{}}
	for _, id := range p.writers.byRecency()[:min(len(p.writers), maxCommittedWriters)] {
		c.writers[id] = p.writers[id]
	}
	return c
}

func (c *committedOffset) metadata() string {
	numbers := []int64{c.Last.Offset, int64(c.Last.Sum)}
	for id, at := range c.writers {
		numbers = append(numbers, int64(id), at.seq, at.offset)
	}
	return metadataPrefix + base64.StdEncoding.EncodeToString(elem.Bytes(numbers))
}

// decodeCommittedOffset ignores metadata that another program wrote. Next is unknown if the Kafka group has no offset.
func decodeCommittedOffset(offset int64, metadata string) *committedOffset {
	c := &committedOffset{position: position{Next: max(offset, unknown), Last: noFingerprint}, writers: writers{}}
	text, ours := strings.CutPrefix(metadata, metadataPrefix)
	data, err := base64.StdEncoding.DecodeString(text)
	numbers := unpack(data)
	if !ours || err != nil || len(numbers) < 2 {
		return c
	}
	c.Last = fingerprint{Offset: numbers[0], Sum: uint32(numbers[1])}
	for numbers = numbers[2:]; len(numbers) >= 3; numbers = numbers[3:] {
		c.writers[writerID(numbers[0])] = lastSeq{seq: numbers[1], offset: numbers[2]}
	}
	return c
}

// unpack copies data, which need not be aligned, into little-endian numbers. It drops an incomplete last one.
func unpack(data []byte) []int64 {
	numbers := make([]int64, len(data)/8)
	copy(elem.Bytes(numbers), data)
	return numbers
}
