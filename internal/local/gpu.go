package local

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"slices"
	"strings"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
	"github.com/replayring/replayring/tensor"
)

// idBufferOffset pairs the GPU buffer N with the host buffer N+128, which takes a copy of its batch's ids.
const idBufferOffset = 128

// mapOnGPU serves a map whose text is a GPU's UUID, a space, and a route of a table on that GPU.
// It returns a random pattern that it wrote at both ends of the buffer, by which the client checks its mapping.
func (b *buffers) mapOnGPU(number uint8, size uint64, text string) (pattern []byte, err error) {
	wanted, route, _ := strings.Cut(text, " ")
	gpu, err := b.gpuOf(route)
	if err != nil {
		return nil, err
	}
	uuid, granule, err := gpu.Sharing()
	if err != nil {
		return nil, err
	}
	if uuid != wanted {
		return nil, fault.Conflict.Errorf("the table is on the GPU with the UUID %s, not %.40q", uuid, wanted)
	}
	pattern = []byte(rand.Text())
	share := func(bytes int) (device.Span, *os.File, error) { return gpu.Share(bytes, pattern) }
	return pattern, b.add(number, size, granule, share, gpu.Unshare)
}

// gpuOf goes through the service, so a client reaches a GPU only by a route that it has the right to call.
func (b *buffers) gpuOf(route string) (device.Sharer, error) {
	program, _, err := b.service.Prepare(route, nil)
	if err != nil {
		return nil, err
	}
	dev, err := program.Device()
	if err != nil {
		return nil, err
	}
	gpu, can := dev.(device.Sharer)
	if !can {
		return nil, fault.Conflict.Errorf("the table is on %s, not on a GPU", dev.Name())
	}
	return gpu, nil
}

// Inputs takes tensors only from a buffer on a GPU, and checks that each lies within it.
func (b *buffers) Inputs(number uint8, text string) ([]graph.SharedInput, error) {
	from := b.Span(number)
	if from.GPU == nil {
		return nil, fault.Invalid.Errorf("slot %d is not mapped on a GPU", number)
	}
	var places []session.Place
	if err := json.Unmarshal([]byte(text), &places); err != nil {
		return nil, fault.Malformed.Errorf("the list of tensors on the GPU: %w", err)
	}
	inputs := make([]graph.SharedInput, len(places))
	for i, p := range places {
		if p.DType == 0 {
			return nil, fault.Malformed.Errorf("%.300q has no dtype", p.Name)
		}
		size, valid := tensor.Spec{DType: p.DType, Shape: p.Shape}.Size()
		if !valid || size == 0 || p.Offset < 0 || size > from.Size-p.Offset {
			return nil, fault.Invalid.Errorf("%.300q at offset %d is empty, or not within the slot's %d bytes", p.Name, p.Offset, from.Size)
		}
		span := from.Slice(p.Offset, p.Offset+size)
		inputs[i] = graph.SharedInput{Name: p.Name, Array: device.Array{DType: p.DType, Shape: p.Shape, Span: span}}
	}
	return inputs, nil
}

// CopyIDs writes a batch's ids to the paired host buffer, which saves a trainer a copy from the GPU before it updates priorities.
func (b *buffers) CopyIDs(number uint8, result *graph.Result) bool {
	i := slices.IndexFunc(result.Outputs, func(t tensor.Tensor) bool { return t.Name == "_id" })
	if i < 0 || !result.Placed || number >= idBufferOffset {
		return false
	}
	ids, into := result.Outputs[i].Data, b.Span(number+idBufferOffset)
	return into.Size > 0 && copy(into.Host, ids) == len(ids)
}
