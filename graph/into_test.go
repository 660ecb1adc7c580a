package graph_test

import (
	"bytes"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func runInto(t *testing.T, r *graphtest.Rig, path, body string, into device.Span) *graph.Result {
	program, request, err := r.Prepare(path, body)
	r.Check(err)
	request.Into = into
	result, err := program.Run(t.Context(), request)
	r.Check(err)
	t.Cleanup(result.Release)
	return result
}

func TestOutputsArePlacedInTheCallersSpanIfAllFit(t *testing.T) {
	checkPlacing(t, devicetest.Device(t), "prioritized", `{"_id": [0], "_priority": [1]}`)
	checkPlacing(t, devicetest.NewFaulty(devicetest.Device(t)), "uniform", "") // which a GPU draws from by itself
}

func checkPlacing(t *testing.T, dev device.Device, sampler, update string) {
	r := graphtest.On(t, dev, graph.Limits{})
	r.Make("table/t", `{"capacity": 8, "episodes": {}, "sampler": {"kind": "`+sampler+`"}, "fields": {
		"next_x": {"dtype": "int16", "shape": [3]}, "reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`)
	r.Do("table/t/append", `{"next_x": [[1, 2, 3], [4, 5, 6]], "reward": [1, 2], "terminated": [0, 1], "truncated": [0, 0], "_stream": [0, 0]}`)
	for path, body := range map[string]string{
		"sample?n=9&seed=1":                                     "",
		"sample?n=9&seed=1&totals=true":                         "",
		"sample?n=0&totals=true":                                "",
		"sample?n=9&seed=1&n_step=2":                            "",
		"sample?n=9&seed=1&future=next_x":                       "",
		"sample?n=9&seed=1&steps=next_x:-1:2,reward:1&n_step=2": "",
		"sample?n=9&seed=1&fields=reward":                       update,
		"sample?n=9&seed=1&writer=w&seq=0&fields=":              update,
		"get": `{"_id": [1, 7]}`,
	} {
		checkPlaced(t, r, dev, "table/t/"+path, body)
	}
}

// checkPlaced repeats a request into spans on the host and on a device: one that its outputs just fit, and one a byte shorter.
func checkPlaced(t *testing.T, r *graphtest.Rig, dev device.Device, path, body string) {
	cpu := host.New(0)
	for _, owner := range []device.Device{cpu, dev} {
		want := runInto(t, r, path, body, device.Span{})
		span, err := owner.Reserve(want.Size)
		r.Check(err)
		if short := runInto(t, r, path, body, span.Slice(0, want.Size-1)); short.Placed || short.Outputs[0].Data == nil {
			t.Errorf("%s was placed in too small a span", path)
		}
		got := runInto(t, r, path, body, span)
		work := device.Work{Host: cpu, Limit: 1 << 20}
		memory, err := device.Read[byte](&work, span)
		r.Check(err)
		for i, out := range want.Outputs {
			if at := got.Offsets[i]; !got.Placed || at%64 != 0 || !bytes.HasPrefix(memory[at:], out.Data) {
				t.Errorf("%s on %s: %s is not at %d", path, owner.Name(), out.Name, at)
			}
		}
		work.Reset()
		owner.Free(span)
	}
}

func TestRaggedOutputsArePlacedIfTheirRowsFit(t *testing.T) {
	dev := devicetest.Device(t)
	r := graphtest.On(t, dev, graph.Limits{})
	const fields = `"capacity": 8, "ragged": {"x": {"capacity": 64}},
		"fields": {"ids": {"dtype": "int16", "ragged": "x"}, "text": {"dtype": "string"}, "reward": {"dtype": "float32", "late": true}}`
	r.Make("table/t", `{`+fields+`, "consumers": {"c": {"passes": 20}}}`)
	r.Make("table/u", `{`+fields+`, "device": "cpu"}`)
	for _, table := range []string{"t", "u"} {
		r.Do("table/"+table+"/append", `{"ids": [[1, 2, 3], [], [4]], "text": ["", "", ""], "reward": [1, 2, 3]}`)
	}
	for _, path := range []string{"t/sample?n=9&seed=1", "t/consume?consumer=c&n=3", "t/scan", "t,u/mix?n=5&seed=1", "u,t/mix?n=5&seed=1"} {
		checkPlaced(t, r, dev, "table/"+path, "")
	}
}

func TestASampleIntoItsTablesDeviceNeedsNoMemoryForItsFields(t *testing.T) {
	dev := devicetest.Device(t)
	r := graphtest.On(t, dev, graph.Limits{WorkingBytes: 32 << 10})
	r.Make("table/t", `{"capacity": 8, "fields": {"x": {"dtype": "int64", "shape": [16]}}}`)
	r.Do("table/t/append", `{"x": [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]}`)
	span, err := dev.Reserve(1 << 20)
	r.Check(err)
	t.Cleanup(func() { dev.Free(span) })
	if result := runInto(t, r, "table/t/sample?n=512", "", span); !result.Placed || result.Size < 64<<10 {
		t.Errorf("got %d bytes, placed: %v", result.Size, result.Placed)
	}
}

func TestIDsThatAGPUDrawsComeToTheHostOnRequest(t *testing.T) {
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	r := graphtest.On(t, gpu, graph.Limits{})
	r.Make("table/t", `{"capacity": 4, "fields": {"x": {"dtype": "int64"}}}`)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3, 4, 5]}`)
	want := runInto(t, r, "table/t/sample?n=20&seed=1", "", device.Span{}).Outputs
	span, err := gpu.Reserve(1 << 10)
	r.Check(err)
	t.Cleanup(func() { gpu.Free(span) })
	program, request, err := r.Prepare("table/t/sample?n=20&seed=1", "")
	r.Check(err)
	request.Into, request.IDsOnHost = span, true
	got, err := program.Run(t.Context(), request)
	r.Check(err)
	defer got.Release()
	if xs := want[len(want)-1].Data; !got.Placed || gpu.Draws() != 2 || !bytes.Equal(got.Outputs[0].Data, xs) {
		t.Errorf("after %d draws on the GPU the ids are %v, want %v", gpu.Draws(), got.Outputs[0].Data, xs)
	}
}
