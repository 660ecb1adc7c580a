package api_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// vectors returns a safetensors body of int64 vectors.
func vectors(named map[string][]int64) []byte {
	var tensors []tensor.Tensor
	for name, values := range named {
		tensors = append(tensors, tensor.Tensor{Name: name, DType: tensor.Int64, Shape: []int{len(values)}, Data: elem.Bytes(values)})
	}
	return bytes.Join(tensor.EncodeSafetensors(tensors), nil)
}

func TestATCPSessionCarriesRaggedRowsGroupsAndLeases(t *testing.T) {
	s := serve(t, api.Config{}, rollouts)
	p := s.session()
	p.ask("/v1/tables/t/open?version=1", nil).is(200)
	p.ask("/v1/tables/t/append", vectors(map[string][]int64{"ids": {7, 8}, "_length.tokens": {3}, "_group": {0}})).refused(422, "invalid", "tokens")
	p.ask("/v1/tables/t/append", vectors(map[string][]int64{"ids": {7, 8}, "_length.tokens": {2}, "_group": {0}})).is(200)
	p.ask("/v1/tables/t/seal", vectors(map[string][]int64{"_group": {0}})).is(200)
	var leased struct {
		Lease []int64 `json:"_lease"`
	}
	s.call("POST /v1/tables/t/consume?consumer=score&n=1", "").has("ids", "[[7,8]]").into(&leased)
	p.request("/v1/tables/t/consume?consumer=train&n=1&timeout=1m", nil)
	s.untilWaiting(1)
	scorer := s.session()
	scorer.ask("/v1/tables/t/renew?consumer=score", vectors(map[string][]int64{"_id": {0}, "_lease": leased.Lease})).is(200)
	scorer.ask("/v1/tables/t/ack?consumer=score",
		vectors(map[string][]int64{"_id": {0}, "_lease": leased.Lease, "ref": {5, 6}, "_length.tokens": {2}, "reward": {1}})).is(200)
	if layout := p.answer().is(200).body; !strings.Contains(layout, `"name":"ref","dtype":"int64","shape":[2]`) {
		t.Errorf("the trainer got %s", layout)
	}
	s.call("POST /v1/tables/t/scan", "").has("ref", "[[5,6]]", "reward", "[1.0]", "_version", "[1]")
	p.ask("/v1/tables/t/expire?below=2", nil).is(200)
	s.call("GET /v1/tables/t", "").has("size", "0")
}

func TestRaggedResultsGoInlineOnlyWhenTheyOutgrowTheirSlot(t *testing.T) {
	s := serve(t, api.Config{}, rollouts)
	l := s.link()
	memory, _ := l.mapSlot(1, 4096)
	for _, length := range []int{3, 0, len(memory)/8 + 1, 5} {
		if length > 2000 {
			t.Skipf("a page of %d bytes holds the longest row", len(memory))
		}
		ids := slices.Repeat([]int64{int64(length)}, length+1)
		body := vectors(map[string][]int64{"ids": ids, "_length.tokens": {int64(length), 1}})
		l.ask(frame{Op: opCall}, "/v1/tables/t/append", body, 200)
		got, data := l.ask(frame{Op: opCall, Slot: 1}, "/v1/tables/t/consume?consumer=score&n=2&fields=ids", nil, 200), memory
		if isInline := got.slot == 0; isInline != (8*length > len(memory)) {
			t.Errorf("a row of %d came in the slot %d", length, got.slot)
		} else if isInline {
			data = got.data
		}
		if !slices.Equal(l.column(got.text, "ids", data), ids) || !slices.Equal(l.column(got.text, "_length.tokens", data), []int64{int64(length), 1}) {
			t.Errorf("a row of %d came as %s", length, got.text)
		}
		leases := vectors(map[string][]int64{"_id": l.column(got.text, "_id", data), "_lease": l.column(got.text, "_lease", data)})
		l.ask(frame{Op: opCall, Slot: 1, BodySlot: 1, Size: uint64(copy(memory, leases))}, "/v1/tables/t/ack?consumer=score", nil, 200)
	}
	if got := s.call("GET /v1/tables/t", "").value("consumers"); !strings.Contains(got, `"finished":8`) {
		t.Errorf("the consumers are %s, want 8 rows scored", got)
	}
}
