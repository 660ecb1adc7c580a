package tensor

import (
	"encoding/binary"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

// A safetensors body is the length of a JSON header in this many bytes, the header, and the data.
const lengthBytes = 8

var safetensorsCodes = [...]string{
	Bool: "BOOL", Uint8: "U8", Int8: "I8", Uint16: "U16", Int16: "I16", Uint32: "U32", Int32: "I32",
	Uint64: "U64", Int64: "I64", Float16: "F16", BFloat16: "BF16", Float32: "F32", Float64: "F64",
}

// EncodeSafetensors returns the parts of a safetensors body: the header, then views of the tensors' data.
// Wide dtypes come first, so every tensor is aligned within the body.
func EncodeSafetensors(tensors []Tensor) [][]byte {
	parts, header, offset := make([][]byte, 1, 1+len(tensors)), beginHeader(len(tensors)), 0
	widestFirst(tensors, func(t *Tensor) {
		header, parts = appendEntry(header, t, offset, offset+len(t.Data)), append(parts, t.Data)
		offset += len(t.Data)
	})
	parts[0] = endHeader(header)
	return parts
}

// EncodeSafetensorsHeader returns the start of a safetensors file whose data is to be written later, and the offset
// of each tensor's data from the end of that header. It ignores the tensors' Data.
// The header lists them in the order given, and their data has the wide dtypes first.
func EncodeSafetensorsHeader(tensors []Tensor, metadata map[string]string) (header []byte, offsets map[string]int) {
	sizeOf := func(t *Tensor) int {
		size, _ := Spec{t.DType, t.Shape}.Size()
		return size
	}
	offsets, end := map[string]int{}, 0
	widestFirst(tensors, func(t *Tensor) { offsets[t.Name], end = end, end+sizeOf(t) })
	if header = beginHeader(len(tensors)); len(metadata) > 0 {
		text, _ := json.Marshal(metadata, json.Deterministic(true), jsontext.AllowInvalidUTF8(true)) // strings always marshal
		header = append(append(header, `"__metadata__":`...), text...)
	}
	for i := range tensors {
		t := &tensors[i]
		header = appendEntry(header, t, offsets[t.Name], offsets[t.Name]+sizeOf(t))
	}
	return endHeader(header), offsets
}

func widestFirst(tensors []Tensor, visit func(*Tensor)) {
	for width := 8; width > 0; width /= 2 {
		for i := range tensors {
			if tensors[i].DType.Size() == width {
				visit(&tensors[i])
			}
		}
	}
}

func beginHeader(tensors int) []byte { return append(make([]byte, lengthBytes, 32+96*tensors), '{') }

func endHeader(header []byte) []byte {
	header = append(header, '}')
	header = append(header, "       "[:-len(header)&7]...) // the data starts at a multiple of 8
	binary.LittleEndian.PutUint64(header, uint64(len(header)-lengthBytes))
	return header
}

func appendEntry(header []byte, t *Tensor, start, end int) []byte {
	if header[len(header)-1] != '{' {
		header = append(header, ',')
	}
	header = append(appendName(header, t.Name), `:{"dtype":"`...)
	header = append(header, safetensorsCodes[t.DType]...)
	header = appendList(append(header, `","shape":`...), t.Shape...)
	header = appendList(append(header, `,"data_offsets":`...), start, end)
	return append(header, '}')
}

func appendList(text []byte, values ...int) []byte {
	text = append(text, '[')
	for i, value := range values {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(text, int64(value), 10)
	}
	return append(text, ']')
}

// Safetensors decodes a safetensors body, giving the tensors in the order of their data.
// Those that have the wanted dtype and are aligned share body's memory. An empty body holds none.
// If DTypeOf is nil, every tensor keeps its dtype.
func (d Decoder) Safetensors(body []byte) ([]Tensor, error) {
	if len(body) == 0 {
		return nil, nil
	}
	d.Limits = d.Limits.withDefaults()
	header, data, err := d.splitSafetensors(body)
	if err != nil {
		return nil, err
	}
	layout, err := layoutOf(header, d.Limits)
	if err != nil {
		return nil, err
	}
	if err := layout.checkDTypes(d.Ignore); err != nil {
		return nil, err
	}
	tensors, err := layout.views(data, d.Ignore)
	if err != nil {
		return nil, err
	}
	decoded := 0
	for i, t := range tensors {
		dtype := t.DType
		if d.DTypeOf != nil {
			if dtype, err = d.DTypeOf(t.Name); err != nil {
				return nil, err
			}
		}
		size, valid := Spec{dtype, t.Shape}.Size()
		if !valid { // only an empty tensor can claim such lengths
			return nil, fault.TooLarge.Errorf("tensor %q has the shape %v, which is too large for %s", t.Name, t.Shape, dtype)
		}
		decoded += size
		if err := d.checkBytes(decoded); err != nil {
			return nil, err
		}
		if tensors[i], err = Convert(t, dtype); err != nil {
			return nil, err
		}
	}
	return tensors, nil
}

// SafetensorsHeader reads the JSON header of a safetensors file, for a caller that reads the data in pieces.
// The tensors have no Data. They are in the order of their data, which is checked to have no gaps or overlaps.
// So that the caller can find the data, Ignore does not apply.
func (d Decoder) SafetensorsHeader(header []byte) (tensors []Tensor, metadata map[string]string, err error) {
	l, err := readLayout(header, d.Limits.withDefaults())
	if err != nil {
		return nil, nil, err
	}
	if err := l.checkDTypes(nil); err != nil {
		return nil, nil, err
	}
	for _, e := range l.entries {
		tensors = append(tensors, Tensor{Name: e.name, DType: e.dtype, Shape: e.Shape})
	}
	return tensors, l.metadata, nil
}

func looksLikeSafetensors(body []byte) bool {
	return len(body) > lengthBytes && body[lengthBytes] == '{' && binary.LittleEndian.Uint64(body) <= uint64(len(body))
}

func (d Decoder) splitSafetensors(body []byte) (header, data []byte, err error) {
	if len(body) < lengthBytes {
		return nil, nil, fault.Malformed.Errorf("safetensors: the body has %d bytes, want at least %d for the header's length", len(body), lengthBytes)
	}
	length, rest := binary.LittleEndian.Uint64(body), body[lengthBytes:]
	if length > uint64(len(rest)) {
		return nil, nil, fault.Malformed.Errorf("safetensors: the header claims %d bytes but %d follow; the body is cut short, or in another format",
			length, len(rest))
	}
	header, data = rest[:length:length], rest[length:]
	if length > uint64(d.Limits.HeaderBytes) {
		if header[0] != '{' { // another format, whose first bytes are no length
			return nil, nil, notAnObject(header)
		}
		return nil, nil, fault.TooLarge.Errorf("safetensors: the header has %d bytes; the limit is %d", length, d.Limits.HeaderBytes)
	}
	return header, data, nil
}
