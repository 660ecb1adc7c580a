package graph_test

import (
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestTheLimitOnAJSONReplyCountsEscapesAndEmptyRows(t *testing.T) {
	const limit = 64 << 10
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{ReplyBytes: limit, WorkingBytes: 16 << 20})
	r.Make("table/text", `{"capacity": 8, "fields": {"text": {"dtype": "string"}}}`)
	r.Do("table/text/append", `{"text": "`+strings.Repeat(`\u0001`, 1000)+`"}`)
	r.Make("table/empty", `{"capacity": 8, "ragged": {"x": {"capacity": 8}}, "fields": {`+list(100, `"f#": {"dtype": "int8", "ragged": "x", "default": 0}`)+`}}`)
	r.Do("table/empty/append", `{"f1": [[]]}`)
	run := func(path string, asJSON bool) (text int, err error) {
		p, request, err := r.Prepare(path, "")
		r.Check(err)
		request.AsJSON = asJSON
		result, err := p.Run(t.Context(), request)
		if err != nil {
			return 0, err
		}
		defer result.Release()
		var written strings.Builder
		err = result.WriteJSON(&written)
		return written.Len(), err
	}
	for fits, tooLarge := range map[string]string{"text/sample?n=10": "text/sample?n=11", "empty/sample?n=200": "empty/sample?n=210"} {
		if text, err := run("table/"+fits, true); err != nil || text > limit {
			t.Errorf("%s gave %d bytes and %v", fits, text, err)
		}
		if text, err := run("table/"+tooLarge, false); err != nil || text <= limit {
			t.Errorf("%s gave %d bytes and %v, want more than the limit", tooLarge, text, err)
		}
		_, err := run("table/"+tooLarge, true)
		r.Refused(err, fault.TooLarge, "as JSON")
	}
}
