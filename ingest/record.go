package ingest

import (
	"hash/fnv"
	"mime"
	"strconv"
	"strings"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const streamField = "_stream"

// recordMeta is what a record's key and headers say.
type recordMeta struct {
	keyHash int64 // FNV-1a of the key and the writer. It is the stream of rows that have no _stream
	keyed   bool  // it has a key or a writer
	writer  writerID
	seq     int64 // -1: none
	format  string
}

// readMeta sets the key's hash even if it returns an error, so that the rejection's gap reaches the right streams.
// format applies if the record has no content type.
func readMeta(m *message, format string) (recordMeta, error) {
	meta := recordMeta{seq: -1, format: format}
	var writer, seq []byte
	hasSeq := false
	for _, header := range m.headers { // of a repeated header, the last counts
		switch {
		case strings.EqualFold(header.Key, "writer"):
			writer = header.Value
		case strings.EqualFold(header.Key, "seq"):
			seq, hasSeq = header.Value, true
		case strings.EqualFold(header.Key, "content-type") && len(header.Value) > 0:
			meta.format = formatOf(string(header.Value))
		}
	}
	hash := fnv.New64a()
	hash.Write(m.key)
	hash.Write(writer)
	meta.keyHash, meta.keyed = int64(hash.Sum64()), len(m.key)+len(writer) > 0
	if !hasSeq {
		return meta, m.readErr // set if the headers could not be read, in which case there are none
	}
	number, err := strconv.ParseUint(string(seq), 10, 63)
	switch {
	case err != nil:
		return meta, fault.Invalid.Errorf("header seq is %.40q, want a decimal integer from 0 up, as text", seq)
	case len(writer) == 0:
		return meta, fault.Invalid.Errorf("header seq came without the header writer")
	}
	meta.writer, meta.seq = writerOf(writer), int64(number)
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
func decodeValue(m *message, format string, decoder tensor.Decoder) ([]tensor.Tensor, error) {
	switch {
	case m.size == 0:
		return nil, fault.Malformed.Errorf("the record has no value")
	case m.size > decoder.MaxBytes:
		return nil, fault.TooLarge.Errorf("the record's value has %d bytes, want at most %d (--max-body)", m.size, decoder.MaxBytes)
	case format == formatSafetensors:
		return decoder.Safetensors(m.value)
	}
	return decoder.JSON(m.value)
}

// namedStreams returns the values of the inputs' _stream, without immediate repeats.
func namedStreams(inputs []tensor.Tensor) (streams []int64) {
	for _, input := range inputs {
		if input.Name != streamField || input.DType != tensor.Int64 {
			continue
		}
		for _, stream := range elem.View[int64](input.Data) {
			if len(streams) == 0 || streams[len(streams)-1] != stream {
				streams = append(streams, stream)
			}
		}
	}
	return streams
}
