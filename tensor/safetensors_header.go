package tensor

import (
	"bytes"
	"cmp"
	"errors"
	"hash/maphash"
	"io"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

// layout is a header that has been parsed and checked. It never changes once made, so goroutines can share it.
type layout struct {
	header   string
	limits   Limits  // that the header was checked against
	entries  []entry // in the order of their data, with no gaps
	axes     int     // of all the entries together
	metadata map[string]string
}

// entry is one tensor in a header.
type entry struct {
	name    string
	dtype   DType  // what Code names, or 0 if that is none of ours
	Code    string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets []int  `json:"data_offsets"`
}

// Senders repeat their headers, and parsing one takes as long as appending a few hundred small rows.
// So layouts are cached for the whole process, in a table indexed by the header's hash. A collision evicts.
var (
	layouts    [512]atomic.Pointer[layout]
	layoutSeed = maphash.MakeSeed()
)

const maxCachedHeader = 8 << 10 // bytes

func layoutOf(header []byte, limits Limits) (*layout, error) {
	if len(header) > maxCachedHeader {
		return readLayout(header, limits)
	}
	cached := &layouts[maphash.Bytes(layoutSeed, header)%uint64(len(layouts))]
	if l := cached.Load(); l != nil && l.limits == limits && l.header == string(header) {
		return l, nil
	}
	l, err := readLayout(header, limits)
	if err == nil {
		l.header = string(header)
		cached.Store(l)
	}
	return l, err
}

// views checks that the layout covers data exactly, and returns views of the tensors that are not ignored.
// They may be unaligned.
func (l *layout) views(data []byte, ignore []string) ([]Tensor, error) {
	tensors, lengths, end := make([]Tensor, 0, len(l.entries)), make([]int, 0, l.axes), 0
	for _, e := range l.entries {
		start := end
		end = e.Offsets[1]
		if end > len(data) {
			return nil, fault.Malformed.Errorf("safetensors: tensor %q ends at byte %d but the data has %d; the body is cut short", e.name, end, len(data))
		}
		if ignored(ignore, e.name) {
			continue
		}
		// Copy the shape, since the caller may change it and the layout is shared. All the copies use one allocation.
		lengths = append(lengths[len(lengths):], e.Shape...)
		tensors = append(tensors, Tensor{e.name, e.dtype, slices.Clip(lengths), data[start:end:end]})
	}
	if end != len(data) {
		return nil, fault.Malformed.Errorf("safetensors: the data has %d bytes but the tensors cover %d", len(data), end)
	}
	return tensors, nil
}

// checkDTypes refuses a dtype that is none of ours, unless its tensor is ignored.
func (l *layout) checkDTypes(ignore []string) error {
	for i := range l.entries {
		if e := &l.entries[i]; e.dtype == 0 && !ignored(ignore, e.name) {
			return fault.Invalid.Errorf("tensor %q: got the dtype %.16q, want one of %s",
				e.name, e.Code, strings.Join(safetensorsCodes[Bool:], ", "))
		}
	}
	return nil
}

// noNulls refuses a null that would otherwise be read as 0 or as "".
var noNulls = json.WithUnmarshalers(json.JoinUnmarshalers(json.UnmarshalFromFunc(notNull[int]), json.UnmarshalFromFunc(notNull[string])))

func notNull[T any](tokens *jsontext.Decoder, _ *T) error {
	if tokens.PeekKind() == 'n' {
		return errors.New("want a value")
	}
	return errors.ErrUnsupported // tells the library to use its default decoding
}

func notAnObject(header []byte) error {
	return fault.Malformed.Errorf("safetensors: the header starts with %.16q, want a JSON object", header)
}

func readLayout(header []byte, limits Limits) (*layout, error) {
	tokens := jsontext.NewDecoder(bytes.NewBuffer(header))
	if token, err := tokens.ReadToken(); err != nil || token.Kind() != '{' {
		return nil, notAnObject(header)
	}
	l := &layout{limits: limits, entries: make([]entry, 0, 8)}
	for {
		token, err := tokens.ReadToken()
		if err != nil {
			return nil, fault.Malformed.Errorf("safetensors: header: %w", err)
		}
		if token.Kind() == '}' {
			break
		}
		if name := token.String(); name == "__metadata__" {
			if err := json.UnmarshalDecode(tokens, &l.metadata, noNulls); err != nil {
				return nil, fault.Malformed.Errorf("safetensors: __metadata__ must be an object of strings: %w", err)
			}
		} else if err := l.readEntry(name, tokens); err != nil {
			return nil, err
		}
	}
	if _, err := tokens.ReadToken(); !errors.Is(err, io.EOF) {
		return nil, fault.Malformed.Errorf("safetensors: the header goes on after its object, want only spaces")
	}
	return l, l.checkEntries()
}

func (l *layout) readEntry(name string, tokens *jsontext.Decoder) error {
	l.entries = append(l.entries, entry{name: name})
	e := &l.entries[len(l.entries)-1]
	if err := json.UnmarshalDecode(tokens, e, noNulls); err != nil {
		return fault.Malformed.Errorf("safetensors: tensor %q: %w", name, err)
	}
	if e.Code == "" || e.Shape == nil || len(e.Offsets) != 2 {
		return fault.Malformed.Errorf("safetensors: tensor %q needs a dtype, a shape and two data_offsets", name)
	}
	l.axes += len(e.Shape)
	return cmp.Or(l.limits.checkCount(len(l.entries)), l.limits.checkRank(name, len(e.Shape)))
}

// checkEntries sorts the entries, sets their dtypes, and checks that their data lies end to end from byte 0.
func (l *layout) checkEntries() error {
	slices.SortStableFunc(l.entries, func(a, b entry) int { return slices.Compare(a.Offsets, b.Offsets) })
	next := 0
	for i, e := range l.entries {
		dtype := DType(max(0, slices.Index(safetensorsCodes[:], e.Code)))
		start, end := e.Offsets[0], e.Offsets[1]
		switch size, valid := (Spec{dtype, e.Shape}).Size(); {
		case !valid:
			return fault.Malformed.Errorf("safetensors: tensor %q has the impossible shape %v", e.name, e.Shape)
		case start != next:
			return fault.Malformed.Errorf("safetensors: tensor %q starts at byte %d, want %d: the data has no gaps or overlaps", e.name, start, next)
		case end < start || dtype != 0 && end-start != size:
			return fault.Malformed.Errorf("safetensors: tensor %q has the data_offsets %v, want %d bytes for %s %v", e.name, e.Offsets, size, e.Code, e.Shape)
		}
		l.entries[i].dtype, next = dtype, end
	}
	return nil
}
