package local

import (
	"encoding/binary"
	"encoding/json"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/tensor"
)

// Each message starts with a header of this size, and each request gets one reply, in order.
// docs/reference/http.md describes the protocol.
const headerBytes = 16

type op uint8

const (
	opHello op = iota + 1 // the text is a ticket
	opMap                 // makes a slot of size bytes, in place of any with its number; with a text, on a GPU
	opCall                // the text is a route with its query, and the body has size bytes
)

// chained marks a call that later ones depend on: if it is refused, the session ends.
const chained = 1

// onGPU marks a call with further inputs in bodySlot, which is on a GPU. Its body comes through the socket,
// and its text ends with a newline and the list of those inputs' places.
const onGPU = 2

// idsOnHost asks for a copy of the results' _id in the host slot whose number is idSlotOffset above the results'.
const (
	idsOnHost    = 4
	idSlotOffset = 128
)

const statusOK = 200

// request is followed by its text, and then by a call's body if that is in no slot.
type request struct {
	op       op
	flags    uint8
	slot     uint8 // for the results; 0 is none
	bodySlot uint8
	text     uint32
	size     uint64
}

func parseRequest(b []byte) request {
	return request{op(b[0]), b[1], b[2], b[3], binary.LittleEndian.Uint32(b[4:]), binary.LittleEndian.Uint64(b[8:])}
}

// reply is followed by its text, and then by a call's results if they are in no slot.
type reply struct {
	op     op
	slot   uint8
	status int
	text   []byte // a refusal's problem, or the results' layout if it is not the session's last
	size   int
}

func (r reply) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint16(append(b, byte(r.op), r.slot), uint16(r.status))
	b = binary.LittleEndian.AppendUint32(b, uint32(len(r.text)))
	return append(binary.LittleEndian.AppendUint64(b, uint64(r.size)), r.text...)
}

// layout says where a call's results lie.
type layout struct {
	Epoch     string  `json:"epoch"`
	Tensors   []place `json:"tensors"`
	IDsOnHost bool    `json:"ids_on_host,omitempty"`
}

type place struct {
	Name   string       `json:"name"`
	DType  tensor.DType `json:"dtype"`
	Shape  []int        `json:"shape"`
	Offset int          `json:"offset"`
}

// change makes l the layout of a result. It returns that as text, or nil if it is the same as before.
func (l *layout) change(epoch string, result *graph.Result, idsOnHost bool) ([]byte, error) {
	if l.Tensors != nil && l.Epoch == epoch && l.IDsOnHost == idsOnHost && slices.EqualFunc(l.Tensors, result.Outputs, place.holds) {
		return nil, nil
	}
	*l = layout{epoch, make([]place, len(result.Outputs)), idsOnHost}
	for i, t := range result.Outputs {
		l.Tensors[i] = place{t.Name, t.DType, append([]int{}, t.Shape...), result.Offsets[i]}
	}
	return json.Marshal(l)
}

func (p place) holds(t tensor.Tensor) bool {
	return p.Name == t.Name && p.DType == t.DType && slices.Equal(p.Shape, t.Shape)
}
