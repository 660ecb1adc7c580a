package graph_test

import (
	"errors"
	"reflect"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const sharedTable = `{"capacity": 3, "sampler": {"kind": "prioritized"}, "episodes": {"truncated": ""}, "fields": {
	"x": {"dtype": "int16", "shape": [2]}, "reward": {"dtype": "float32"}, "next_x": {"dtype": "int64"}, "terminated": {"dtype": "bool"}}}`

func vector[T any](name string, dtype tensor.DType, values ...T) tensor.Tensor {
	return tensor.Tensor{Name: name, DType: dtype, Shape: []int{len(values)}, Data: elem.Bytes(values)}
}

// twoRows has a tensor of each kind: converted with a check or without, left as it is, and read by the host.
func twoRows(x float64) []tensor.Tensor {
	pairs := vector("x", tensor.Float64, 1, -2, x, 4)
	pairs.Shape = []int{2, 2}
	return []tensor.Tensor{
		pairs, vector[int8]("reward", tensor.Int8, 5, -6), vector[int64]("next_x", tensor.Int64, 7, 8), vector[byte]("terminated", tensor.Bool, 77, 0),
		vector[int32]("_stream", tensor.Int32, 9, 9), vector[float32]("_priority", tensor.Float32, 2, 3),
	}
}

// appendShared appends tensors from the GPU's memory, where each starts margin bytes past an aligned address.
func appendShared(t *testing.T, r *graphtest.Rig, gpu *devicetest.Faulty, margin, failingCall int, rows []tensor.Tensor) error {
	stream, err := gpu.Open()
	r.Check(err)
	defer stream.Close()
	program, request, err := r.Prepare("table/t/append", "")
	r.Check(err)
	for _, in := range rows {
		span, err := stream.Upload(append(make([]byte, margin), in.Data...))
		r.Check(err)
		array := device.Array{DType: in.DType, Shape: in.Shape, Span: span.Slice(margin, span.Size)}
		request.Shared = append(request.Shared, graph.SharedInput{Name: in.Name, Array: array})
	}
	gpu.FailAfter(failingCall)
	result, err := program.Run(t.Context(), request)
	if err == nil {
		result.Release()
	}
	return err
}

func TestSharedInputsAreConvertedAndAFailureLeavesNoEffect(t *testing.T) {
	for _, c := range []struct {
		journaled bool
		margin    int
	}{{false, 0}, {false, 3}, {true, 0}, {true, 3}} {
		gpu := devicetest.NewFaulty(devicetest.Device(t))
		r := graphtest.On(t, gpu, graph.Limits{})
		if c.journaled {
			r.Restore()
		}
		r.Make("table/t", sharedTable)
		r.Do("table/t/append", `{"x": [[0, 0], [0, 0]], "reward": [0, 1], "next_x": [0, 0], "terminated": [0, 0], "_stream": [9, 9]}`)
		before, call := everything(r), 1
		for ; ; call++ {
			err := appendShared(t, r, gpu, c.margin, call, twoRows(3))
			if gpu.FailAfter(0); !errors.Is(err, devicetest.ErrInjected) {
				r.Check(err)
				break
			}
			expectState(t, r, before, err)
		}
		if call < 8 {
			t.Errorf("%+v: only %d calls could fail", c, call-1)
		}
		r.Expect("table/t/scan", "", `{"x": [[0, 0], [1, -2], [3, 4]], "reward": [1, 5, -6], "next_x": [0, 7, 8],
			"terminated": [false, true, false], "_stream": [9, 9, 9], "_priority": [1, 2, 3]}`)
		returns := map[float64]float64{}
		batch := r.Do("table/t/sample?n=99&seed=1&n_step=9&gamma=1", "")
		for i, id := range batch.Numbers("_id") {
			returns[id] = batch.Numbers("reward")[i]
		}
		if want := map[float64]float64{1: 6, 2: 5, 3: -6}; !reflect.DeepEqual(returns, want) {
			t.Errorf("%+v: the returns are %v, want %v", c, returns, want)
		}
	}
}

func TestASharedValueThatDoesNotFitIsRefusedAsInABody(t *testing.T) {
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	r := graphtest.On(t, gpu, graph.Limits{})
	r.Make("table/t", sharedTable)
	before := everything(r)
	for _, x := range []float64{0.5, 32768, -1e300} {
		_, want := tensor.Convert(twoRows(x)[0], tensor.Int16)
		r.Refused(appendShared(t, r, gpu, 0, 0, twoRows(x)), fault.Invalid, `tensor "x"[1][0]`, want.Error())
		expectState(t, r, before, x)
	}
}

func TestAnyByteButZeroOfASharedBoolIsStoredAsOne(t *testing.T) {
	const fields = `"capacity": 4, "fields": {"seen": {"dtype": "bool", "shape": [2]}, "x": {"dtype": "uint8", "shape": [2]}, "end": {"dtype": "bool"}}`
	const episodes = `, "episodes": {"terminated": "end", "truncated": ""}, "sequence": {"length": 2}`
	seen, x := vector[byte]("seen", tensor.Bool, 0, 2, 128, 1, 255, 0), vector[byte]("x", tensor.Uint8, 5, 6, 6, 7, 7, 8)
	seen.Shape, x.Shape = []int{3, 2}, []int{3, 2}
	rows := []tensor.Tensor{seen, x, vector[byte]("end", tensor.Bool, 0, 64, 0), vector[int64]("_stream", tensor.Int64, 1, 1, 1)}
	want := map[string][]byte{"seen": {0, 1, 1, 1, 1, 0}, "x": x.Data, "end": {0, 1, 0}}
	for _, keys := range []string{"", `, "device": "cpu"`, `, "frames": {"fields": ["x"], "stack": 2, "capacity": 64}`, `, "frames": {"fields": ["seen"], "stack": 2, "capacity": 64}`} {
		for _, journaled := range []bool{false, true} {
			gpu := devicetest.NewFaulty(devicetest.Device(t))
			r := graphtest.On(t, gpu, graph.Limits{})
			if journaled {
				r.Restore()
			}
			r.Make("table/t", "{"+fields+episodes+keys+"}")
			r.Check(appendShared(t, r, gpu, 0, 0, rows))
			r.Match(r.Info("table/t"), `{"ready": 1}`) // the second window would cross the episode's end
			r.Call("table/t/scan", func(outputs []tensor.Tensor) {
				got := map[string][]byte{}
				for _, out := range outputs {
					if want[out.Name] != nil {
						got[out.Name] = out.Data
					}
				}
				if !reflect.DeepEqual(got, want) {
					t.Errorf("with %q, journaled %t: got %v, want %v", keys, journaled, got, want)
				}
			})()
		}
	}
}
