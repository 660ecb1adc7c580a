package devicetest

import (
	"encoding/binary"
	"fmt"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// convertRefusesWhatDoesNotSurvive compares with tensor.Convert, which defines the rules. The values that survive
// go in one call, which must find no misfit. Each of the others has a call of its own, which must.
func convertRefusesWhatDoesNotSurvive(r *rig) {
	for _, from := range dtypes {
		values := castEdges(from)
		for range 20 {
			values = append(values, r.anyValue(from), r.plainValue(from))
		}
		for _, to := range dtypes {
			var fit, want, unfit []value
			for _, v := range values {
				data := binary.LittleEndian.AppendUint64(nil, v.bits)[:from.Size()]
				if out, err := tensor.Convert(tensor.Tensor{DType: from, Data: data}, to); err == nil {
					fit, want = append(fit, v), append(want, value{to, binary.LittleEndian.Uint64(append(out.Data, make([]byte, 8)...))})
				} else {
					unfit = append(unfit, v)
				}
			}
			if to.Holds(from) != (len(unfit) == 0) {
				r.Errorf("Holds is %v from %s to %s, and these do not survive: %v", to.Holds(from), from, to, unfit)
			}
			r.checkSurvivors(array{from, []int{len(fit)}, fit}, want)
			r.checkMisfits(array{from, []int{len(unfit)}, unfit}, to)
		}
	}
}

func (r *rig) checkSurvivors(in array, want []value) {
	what := fmt.Sprintf("Convert from %s to %s", in.dtype, want[0].dtype)
	for i, got := range r.result(what, want[0].dtype, in.shape, func(out device.Array) error {
		misfit := r.upload([]byte{9})
		err := r.stream.Convert([]device.Conversion{{Out: out, In: r.input(in)}}, misfit)
		r.same("the verdict on a sound "+what, r.read(misfit), []byte{0})
		return err
	}) {
		if !near(got, want[i], 0) {
			r.Fatalf("%s: %v gave %v, want %v", what, in.values[i], got, want[i])
		}
	}
}

func (r *rig) checkMisfits(in array, to tensor.DType) {
	all, size := r.input(in), in.dtype.Size()
	out, verdicts := device.Array{DType: to, Span: r.alloc(to.Size())}, r.alloc(len(in.values))
	for i := range in.values {
		one := device.Array{DType: in.dtype, Span: all.Slice(i*size, (i+1)*size)}
		r.must(r.stream.Convert([]device.Conversion{{Out: out, In: one}}, verdicts.Slice(i, i+1)))
	}
	for i, verdict := range r.read(verdicts) {
		if verdict != 1 {
			r.Fatalf("Convert to %s gave the verdict %d on %v, want 1", to, verdict, in.values[i])
		}
	}
}

func convertTakesManyArraysAndAnyBool(r *rig) {
	const long = 20_000
	noise, flags := r.noise(long), make([]byte, long)
	for i, b := range noise {
		flags[i] = min(b, 1)
	}
	bools := device.Array{DType: tensor.Bool, Shape: []int{long}, Span: r.upload(noise)}
	conversions := []device.Conversion{
		{Out: device.Array{DType: tensor.Uint8, Span: r.alloc(2)}, In: int32s(r.uploadInt32s(7, 255), 2)},
		{Out: device.Array{DType: tensor.Uint8}, In: int32s(device.Span{}, 0)},
		{Out: device.Array{DType: tensor.Bool, Span: r.alloc(long)}, In: bools},
		{Out: device.Array{DType: tensor.Int8, Span: r.alloc(long)}, In: bools},
	}
	r.must(r.stream.Convert(nil, device.Span{}))
	r.must(r.stream.Convert(conversions, device.Span{}))
	for i, want := range [][]byte{{7, 255}, nil, flags, flags} {
		r.same(fmt.Sprint("conversion ", i), r.read(conversions[i].Out.Span), want)
	}
}
