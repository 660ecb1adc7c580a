package ingest

import (
	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/elem"
)

func appendNumbers(data []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		data = kbin.AppendVarlong(data, n)
	}
	return data
}

func appendPoint(data []byte, p graph.Point) []byte {
	data = appendNumbers(data, int64(len(p)))
	for _, next := range p {
		data = appendNumbers(data, int64(next.Table), next.ID)
	}
	return data
}

func decodePoint(in *kbin.Reader) (p graph.Point) {
	for n := in.Varlong(); n > 0 && in.Ok(); n-- {
		p = append(p, graph.NextID{Table: uint32(in.Varlong()), ID: in.Varlong()})
	}
	return p
}

func (n gapNumber) encode() []byte { return appendNumbers(nil, int64(n)) }

func (t unreadUntil) encode() []byte { return appendNumbers(nil, int64(t)) }

func (w writer) encode() []byte {
	return appendPoint(appendNumbers(elem.Bytes([]int64{w.highest, w.offset}), w.previous, w.gap, w.floor), w.floorAt)
}

func decodeWriter(in *kbin.Reader) (w writer) {
	if head := unpack(in.Span(16)); in.Ok() {
		w = writerWithNoHistory(head[0], head[1])
	}
	if len(in.Src) > 0 {
		w.previous, w.gap, w.floor, w.floorAt = in.Varlong(), in.Varlong(), in.Varlong(), decodePoint(in)
	}
	return w
}

// writerWithNoHistory is a writer as version 0.1.0 stored it, which does not say which lower seqs were seen.
func writerWithNoHistory(highest, offset int64) writer {
	return writer{highest: highest, offset: offset, previous: highest, floor: highest}
}

func (holes page) encode() (data []byte) {
	for _, h := range holes {
		data = appendPoint(appendNumbers(data, h.first, h.last-h.first), h.at)
	}
	return data
}

func decodePage(in *kbin.Reader) (holes page) {
	for len(in.Src) > 0 {
		first := in.Varlong()
		holes = append(holes, hole{first, first + in.Varlong(), decodePoint(in)})
	}
	return holes
}

func (s *stream) encode() []byte {
	return appendNumbers(nil, int64(s.partition), int64(s.writer), s.keyHash, s.gapsSeen, s.born, s.doubtFrom, s.doubtUntil, int64(s.flags))
}

func decodeStream(in *kbin.Reader) *stream {
	n := in.Varlong
	return &stream{streamState: streamState{int32(n()), writerID(n()), n(), n(), n(), n(), n(), streamFlags(n())}}
}

func (h history) encode() (data []byte) {
	for _, m := range h {
		data = appendPoint(appendNumbers(data, m.timestamp), m.at)
	}
	return data
}

func decodeHistory(in *kbin.Reader) (h history) {
	for len(in.Src) > 0 {
		h = append(h, milestone{in.Varlong(), decodePoint(in)})
	}
	return h
}

// unpack copies data, which need not be aligned, into little-endian numbers. It drops an incomplete last one.
func unpack(data []byte) []int64 {
	numbers := make([]int64, len(data)/8)
	copy(elem.Bytes(numbers), data)
	return numbers
}
