package ingest

import (
	"encoding/base64"
	"encoding/json"
	"strings"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/replayring/replayring/ingest/internal/broker"
)

const (
	metadataPrefix = "replayring/2:"
	// maxMetadata is what brokers allow by default. The most recent writers get what the rest leaves of it.
	maxMetadata = 4096
)

// metadata gives up holes, and then writers, until it fits.
func (c *committedOffset) metadata() string {
	head, _ := json.Marshal(c)
	writers := c.writers
	for holes := newestHoles; ; holes /= 2 {
		var data []byte
		for _, w := range writers {
			data = w.keeping(holes).appendTo(data)
		}
		if text := metadataPrefix + string(head) + " " + base64.StdEncoding.EncodeToString(data); len(text) <= maxMetadata {
			return text
		} else if holes == 0 {
			writers = writers[:len(writers)*7/8]
		}
	}
}

// appendTo gives seqs as their distance below the highest, which is short.
func (h handedWriter) appendTo(data []byte) []byte {
	data = appendNumbers(data, int64(h.id), h.highest, h.highest-h.floor, int64(len(h.holes)))
	for _, hole := range h.holes {
		data = appendNumbers(data, h.highest-hole.first, h.highest-hole.last)
	}
	return data
}

func decodeHandedWriter(in *kbin.Reader) handedWriter {
	h := handedWriter{id: writerID(in.Varlong()), highest: in.Varlong()}
	h.floor = h.highest - in.Varlong()
	for n := in.Varlong(); n > 0 && in.Ok(); n-- {
		h.holes = append(h.holes, hole{first: h.highest - in.Varlong(), last: h.highest - in.Varlong()})
	}
	return h
}

// decodeCommittedOffset ignores metadata that another program wrote. Next is unknown if the Kafka group has no offset.
func decodeCommittedOffset(offset int64, metadata string) *committedOffset {
	c := &committedOffset{Position: nowhere}
	switch version, text, _ := strings.Cut(metadata, ":"); version + ":" {
	case metadataPrefix:
		c.decode(text)
	case "replayring/1:":
		c.decodeVersion1(text)
	}
	if c.Next != offset && c.Next != unknown { // another program has moved the offset and kept the metadata
		c = &committedOffset{Position: nowhere}
	}
	c.Next = max(offset, unknown)
	return c
}

func (c *committedOffset) decode(text string) {
	head, tail, _ := strings.Cut(text, " ")
	data, err := base64.StdEncoding.DecodeString(tail)
	if err != nil || json.Unmarshal([]byte(head), c) != nil {
		return
	}
	for in := (&kbin.Reader{Src: data}); len(in.Src) > 0; {
		if w := decodeHandedWriter(in); in.Ok() {
			c.writers = append(c.writers, w)
		}
	}
}

// decodeVersion1 reads what version 0.1.0 committed: a fingerprint, then each writer's id, highest seq and offset.
func (c *committedOffset) decodeVersion1(text string) {
	data, err := base64.StdEncoding.DecodeString(text)
	numbers := unpack(data)
	if err != nil || len(numbers) < 2 {
		return
	}
	c.Last = broker.Fingerprint{Offset: numbers[0], Sum: uint32(numbers[1])}
	for numbers = numbers[2:]; len(numbers) >= 3; numbers = numbers[3:] {
		c.writers = append(c.writers, handedWriter{id: writerID(numbers[0]), highest: numbers[1], floor: numbers[1]})
	}
}
