package ingest

import (
	"cmp"
	"errors"
	"hash/fnv"
	"math"
	"mime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// entry is a message of a partition, decoded.
type entry struct {
	*broker.Message
	recordMeta
	partition *partition
	turn      int64 // its timestamp, or when it was decoded if that is earlier
	inputs    []tensor.Tensor
	bulky     bool // its inputs were dropped, to be decoded again in its turn; see maxGrowth
	rejection error
	move      func(*attempt) // set if the message is a jump that the server has decided on

	// An attempt sets these.
	order     order
	belongs   graph.Interval // where its rows belong, if it is late and rows are joined there
	writerGap int64
}

// hasRows reports whether the entry is a record that has not been rejected so far.
func (e *entry) hasRows() bool { return !e.Hidden && e.rejection == nil }

// stream returns the stream of rows that have no _stream, or nil.
func (e *entry) stream() *int64 {
	if !e.keyed {
		return nil
	}
	return &e.keyHash
}

// decode appends an entry for each message.
func (p *partition) decode(entries []entry, messages []broker.Message) []entry {
	now, entries := time.Now().UnixMilli(), slices.Grow(entries, len(messages))
	for i := range messages {
		m := &messages[i]
		e := entry{Message: m, partition: p, rejection: m.ReadErr, turn: math.MinInt64}
		if m.Jump == nil {
			e.turn = min(m.Timestamp, now) // or one from the future would hold up its partition while others have records
		}
		if !m.Hidden {
			e.recordMeta, e.rejection = readMeta(m, cmp.Or(p.source.config.Format, formatJSON))
		}
		if e.hasRows() {
			e.inputs, e.rejection = decodeValue(m, e.format, p.source.decoder)
			if e.bulky = dataBytes(e.inputs) > maxGrowth*m.Size; e.bulky {
				e.inputs = nil
			}
		}
		entries = append(entries, e)
	}
	return entries
}

// maxGrowth bounds the memory of the records that wait, as a multiple of their size. Only the values that fill
// the rows which lack a field can make a record grow more when it is decoded.
const maxGrowth = 16

func dataBytes(tensors []tensor.Tensor) (bytes int) {
	for _, t := range tensors {
		bytes += len(t.Data)
	}
	return bytes
}

// recordMeta is what a record's key and headers say.
type recordMeta struct {
	keyHash int64 // FNV-1a of the key and the writer. It is the stream of rows that have no _stream
	keyed   bool  // it has a key or a writer
	writer  writerID
	seq     int64 // -1: none
	format  string

	version, epoch []byte // the headers about groups, or nil. Any other target ignores them, whatever they hold
}

// readMeta sets the key's hash even if it returns an error, so that the rejection's gap reaches the right streams.
// format applies if the record has no content type.
func readMeta(m *broker.Message, format string) (recordMeta, error) {
	meta := recordMeta{seq: -1, format: format}
	var writer, seq []byte
	hasSeq := false
	for _, header := range m.Headers { // of a repeated header, the last counts
		switch {
		case strings.EqualFold(header.Key, "writer"):
			writer = header.Value
		case strings.EqualFold(header.Key, "seq"):
			seq, hasSeq = header.Value, true
		case strings.EqualFold(header.Key, "content-type") && len(header.Value) > 0:
			meta.format = formatOf(string(header.Value))
		case strings.EqualFold(header.Key, "version"):
			meta.version = header.Value
		case strings.EqualFold(header.Key, "epoch"):
			meta.epoch = header.Value
		}
	}
	hash := fnv.New64a()
	hash.Write(m.Key)
	hash.Write(writer)
	meta.keyHash, meta.keyed = int64(hash.Sum64()), len(m.Key)+len(writer) > 0
	if len(writer) > 0 {
		meta.writer = writerOf(writer)
	}
	if !hasSeq {
		return meta, m.ReadErr // set if the headers could not be read, in which case there are none
	}
	number, err := strconv.ParseUint(string(seq), 10, 63)
	switch {
	case err != nil:
		return meta, fault.Invalid.Errorf("header seq is %.40q, want a decimal integer from 0 up, as text", seq)
	case len(writer) == 0:
		return meta, fault.Invalid.Errorf("header seq came without the header writer")
	}
	meta.seq = int64(number)
	return meta, nil
}

func formatOf(contentType string) string {
	media, _, _ := mime.ParseMediaType(contentType)
	if media == "application/x-safetensors" || media == formatSafetensors {
		return formatSafetensors
	}
	return formatJSON
}

// decodeValue returns tensors that may share the message's memory.
func decodeValue(m *broker.Message, format string, decoder tensor.Decoder) ([]tensor.Tensor, error) {
	switch {
	case m.Size == 0:
		return nil, fault.Malformed.Errorf("the record has no value")
	case m.Size > decoder.MaxBytes:
		return nil, fault.TooLarge.Errorf("the record's value has %d bytes, want at most %d (--max-body)", m.Size, decoder.MaxBytes)
	}
	decode := decoder.JSON
	if format == formatSafetensors {
		decode = decoder.Safetensors
	}
	inputs, err := decode(m.Value)
	if errors.Is(err, fault.Malformed) {
		err = fault.Malformed.Errorf("its value was read as %s (a source takes json or safetensors, as its format or "+
			"the record's content-type header says): %w", format, err)
	}
	return inputs, err
}
