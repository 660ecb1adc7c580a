package session

import (
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/tensor"
)

// headerBytes is the size of the header that starts each request and each reply. Its numbers are little-endian.
const headerBytes = 16

// frameKind is a frame's first byte. A reply has the kind of its request.
type frameKind uint8

const (
	helloFrame    frameKind = iota + 1 // the text is the client's credential
	mapFrame                           // makes a shared buffer of size bytes, in place of any with its number
	callFrame                          // the text is a route with its query, and the body has size bytes
	progressFrame                      // during a stream, the sender has moved size more bytes
)

// The flags of a call.
const (
	// flagChained says that later calls depend on this one: if it is refused, the session ends.
	flagChained = 1 << iota
	// flagSharedInputs says that further inputs are to be used where they lie, in bodyBuffer. The body then
	// comes over the connection, and the text ends with a newline and the JSON list of those inputs' places.
	flagSharedInputs
	// flagCopyIDs asks for a second copy of the results' _id. See [Buffers.CopyIDs].
	flagCopyIDs
	// flagStream says that the call's file passes through buffer, as a [ring].
	flagStream
)

const statusOK = 200

// request is a request's header. Its text follows, and then a call's body unless that is in a shared buffer.
type request struct {
	kind       frameKind
	flags      uint8
	buffer     uint8 // the shared buffer to map, or for a call's results; 0 is none
	bodyBuffer uint8 // the shared buffer that holds a call's body; 0 is none
	textBytes  uint32
	size       uint64
}

func parseRequest(b []byte) request {
	return request{frameKind(b[0]), b[1], b[2], b[3], binary.LittleEndian.Uint32(b[4:]), binary.LittleEndian.Uint64(b[8:])}
}

// reply is a reply's header and text. A call's results follow unless they are in a shared buffer.
type reply struct {
	kind   frameKind
	buffer uint8
	status int
	text   []byte // a refusal's problem, or the results' layout if that has changed
	size   int
}

func (r reply) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint16(append(b, byte(r.kind), r.buffer), uint16(r.status))
	b = binary.LittleEndian.AppendUint32(b, uint32(len(r.text)))
	return append(binary.LittleEndian.AppendUint64(b, uint64(r.size)), r.text...)
}

// layout says where a call's results lie. A trainer gets the same one batch after batch, so it is sent only when it changes.
type layout struct {
	Epoch     string  `json:"epoch"`
	Timeline  string  `json:"timeline"`
	Tensors   []Place `json:"tensors"`
	CopiedIDs bool    `json:"ids_on_host,omitempty"`
}

// Place is a tensor's type and its offset in a call's results or in a shared buffer.
type Place struct {
	Name   string       `json:"name"`
	DType  tensor.DType `json:"dtype"`
	Shape  []int        `json:"shape"`
	Offset int          `json:"offset"`
}

// update makes l the layout of a result. It returns the new layout as JSON, or nil if nothing changed.
func (l *layout) update(result *graph.Result, copiedIDs bool) ([]byte, error) {
	program := result.Program()
	timeline := program.Timeline() // which includes the epoch
	if l.Tensors != nil && l.Timeline == timeline && l.CopiedIDs == copiedIDs && slices.EqualFunc(l.Tensors, result.Outputs, Place.describes) {
		return nil, nil
	}
	*l = layout{program.Epoch(), timeline, make([]Place, len(result.Outputs)), copiedIDs}
	for i, t := range result.Outputs {
		l.Tensors[i] = Place{t.Name, t.DType, append([]int{}, t.Shape...), result.Offsets[i]}
	}
	return json.Marshal(l)
}

// describes need not compare offsets, since they follow from the dtypes and shapes of the tensors before.
func (p Place) describes(t tensor.Tensor) bool {
	return p.Name == t.Name && p.DType == t.DType && slices.Equal(p.Shape, t.Shape)
}
