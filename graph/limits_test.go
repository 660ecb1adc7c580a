package graph_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

func TestKeptRepliesAreBoundedForEachToken(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{ReplyBytes: 1000, WorkingBytes: 1 << 20})
	r.Make("table/q", `{"capacity": 100, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`)
	r.Do("table/q/append", `{"x": [`+strings.Repeat("0,", 99)+`0]}`)
	var tokens access.Tokens
	r.Check(tokens.Add("quiet", access.Definition{Secret: "s", Role: "train"}))
	quiet, _ := tokens.Find("s")
	takeQuietly := func() {
		program, request, err := r.Prepare("table/q/sample?n=1&writer=w&seq=0", "")
		r.Check(err)
		request.Grant = quiet
		result, err := program.Run(t.Context(), request)
		r.Check(err)
		result.Release()
	}
	takeQuietly()
	for i := range 9 {
		r.Do(fmt.Sprintf("table/q/sample?n=10&writer=w%d&seq=0", i), "")
	}
	r.Refuse("table/q/sample?n=10&writer=w0&seq=0", "", fault.AlreadyApplied, "no longer kept")
	r.Do("table/q/sample?n=10&writer=w8&seq=0", "")
	takeQuietly()
	r.Match(r.Info("table/q"), `{"size": 9}`)
}

func TestIdleStreamsAreForgottenWithTheirRows(t *testing.T) {
	const rows, batches = 1000, 200
	r := graphtest.New(t)
	r.Make("table/t", `{"capacity": 1000, "episodes": {},
		"fields": {"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`)
	streams, flags := make([]int64, rows), make([]bool, rows)
	appendBatch := r.Call("table/t/append", func([]tensor.Tensor) {}, graphtest.Vector("_stream", tensor.Int64, streams),
		graphtest.Vector("reward", tensor.Float32, make([]float32, rows)),
		graphtest.Vector("terminated", tensor.Bool, flags), graphtest.Vector("truncated", tensor.Bool, flags))
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heap()
	for batch := range batches {
		for i := range streams {
			streams[i] = int64(batch*rows + i)
		}
		appendBatch()
	}
	// To remember a stream takes 16 bytes at least.
	if grown := heap() - before; grown > 8*rows*batches {
		t.Errorf("%d streams left %d bytes behind", rows*batches, grown)
	}
	r.Expect("table/t/scan?n=1", "", `{"_stream": [199000]}`)
}

// The working memory is too small for these replies, so a route that began to gather one would name that limit instead.
func TestAReplyPastTheLimitIsRefusedBeforeItIsGatheredOrWaitedFor(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{ReplyBytes: 10_000, WorkingBytes: 8000})
	r.Make("table/t", `{"capacity": 100, "fields": {"x": {"dtype": "uint8", "shape": [1000]}}}`)
	r.Refuse("table/t/sample?n=2000000000&timeout=5m", "", fault.TooLarge, "--max-body")
	for range 20 {
		r.Do("table/t/append", `{"x": `+zeros(1000)+`}`)
	}
	for verb, body := range map[string]string{"sample?n=20": "", "scan": "", "get": `{"_id": ` + zeros(20) + `}`} {
		r.Refuse("table/t/"+verb, body, fault.TooLarge, "--max-body")
	}
}
