//go:build cuda

package gpu

import (
	"bytes"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/random"
)

// The control workload, packed in a row: action, next_obs, obs, reward and two flags.
var controlWidths = []int{24, 68, 68, 4, 1, 1}

const controlBytes, controlStride = 166, 192

// BenchmarkControlDraw interleaves two ways to get the same 32,768 rows and their ids: a draw on the GPU,
// and a gather of what the host has drawn. The ratio is the speed of the first over that of the second.
func BenchmarkControlDraw(b *testing.B) {
	r, d := newRaw(b), device.Draw{Rows: 32768, Count: 1 << 20, Capacity: 1 << 20}
	if testing.Short() {
		d.Rows, d.Count, d.Capacity = 16, 64, 64
	}
	ring, batch := r.reserve(d.Capacity*controlStride), r.reserve(d.Rows*(8+controlBytes))
	rows := make([]uint64, ring.Size/8)
	for i := range rows {
		rows[i] = d.Key.Number(i)
	}
	r.want(r.copyIn(ring.Address, elem.Bytes(rows)), nil)

	d.IDs = batch.Slice(0, 8*d.Rows)
	d.Columns = packed(ring, controlStride, controlWidths, nil, batch.Slice(d.IDs.Size, batch.Size))
	slots, ids := make([]int32, d.Rows), make([]int64, d.Rows)
	listed := append(packed(ring, controlStride, controlWidths, slots, batch.Slice(d.IDs.Size, batch.Size)), device.Whole(device.HostSpan(elem.Bytes(ids)), d.IDs))
	draw := func() { r.want(r.Draw(d), nil) }
	gather := func() {
		for i := range slots {
			rank := d.Rank(i)
			slots[i], ids[i] = int32(rank), int64(rank)
		}
		r.want(r.Gather(listed), nil)
	}
	result := func(way func()) []byte {
		r.want(r.zero(batch), nil)
		way()
		got, err := r.Download(batch)
		r.want(err, nil)
		r.want(r.Wait(), nil)
		return got
	}
	if !bytes.Equal(result(draw), result(gather)) {
		b.Fatal("the two ways give different batches")
	}
	afresh := func(way func()) func() { // so that neither finds its rows in the cache
		return func() { d.Key = random.New(uint64(d.Key)); way() }
	}
	r.race(b, afresh(draw), afresh(gather))
}
