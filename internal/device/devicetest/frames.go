package devicetest

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// matchFindsFirstEqualFrames draws frames from a few that differ in one byte, the first and the last among them.
func matchFindsFirstEqualFrames(r *rig) {
	for _, c := range []struct{ width, depth, stacks, rows, margin int }{
		{1, 1, 1, 9, 0}, {6, 3, 1, 40, 0}, {7056, 4, 2, 5, 0}, {48, 4, 2, 70, 4}, {48, 2, 3, 9, 1}, {8, 17, 1, 6, 0}, {4, 128, 2, 3, 0}, {16, 2, 1, 0, 0},
	} {
		kinds := [][]byte{r.noise(c.width)}
		for i := range 2 * c.depth * c.stacks {
			kind := bytes.Clone(kinds[0])
			kind[pick(r, 0, c.width-1, r.random.IntN(c.width))] += byte(1 + i%255)
			kinds = append(kinds, kind)
		}
		const stored = 2
		f := device.Frames{Width: c.width, Depth: c.depth, Ring: r.upload(slices.Concat(kinds...))}
		rows, stacks := make([][][]byte, stored+c.rows), slices.Repeat([][]byte{make([]byte, c.margin)}, c.stacks)
		for row := range rows {
			for frame := range c.depth * c.stacks {
				kind := r.random.IntN(len(kinds))
				if rows[row] = append(rows[row], kinds[kind]); row < stored {
					f.Stored = append(f.Stored, int32(kind))
				} else {
					stacks[frame/c.depth] = append(stacks[frame/c.depth], kinds[kind]...)
				}
			}
			if row >= stored {
				f.Previous = append(f.Previous, int32(r.random.IntN(row+1)-1))
			}
		}
		for _, data := range stacks {
			f.Stacks = append(f.Stacks, r.upload(data).Slice(c.margin, len(data)))
		}
		got := make([]int16, c.rows*f.PerRow())
		r.must(r.stream.Match(f, got))
		for i, match := range got {
			row, frame := i/f.PerRow(), i%f.PerRow()
			candidates := make([][]byte, f.PerRow())
			copy(candidates, rows[stored+row][:frame])
			if previous := f.Previous[row]; previous >= 0 {
				candidates = append(candidates, rows[previous]...)
			}
			want := slices.IndexFunc(candidates, func(other []byte) bool { return bytes.Equal(other, rows[stored+row][frame]) })
			if int(match) != want {
				r.Fatalf("%+v: frame %d of row %d matches %d, want %d", c, frame, row, match, want)
			}
		}
		r.reopen()
	}
}

// transposeSwapsTheMiddleAxes joins stacks of frames on their last axis and splits them, and must write nothing beyond its output.
func transposeSwapsTheMiddleAxes(r *rig) {
	const margin = 16
	for _, dtype := range []tensor.DType{tensor.Uint8, tensor.Float16, tensor.Float32, tensor.Int64} {
		for _, c := range [][4]int{{3, 4, 600, 1}, {2, 4, 32, 1}, {1, 4, 15, 1}, {2, 3, 37, 3}, {1, 4, 50, 3}, {1, 2, 70, 7}, {1, 5, 40, 1},
			{2, 4, 1, 3}, {1, 2, 9, 5}, {2, 5, 3, 20}, {1, 1, 1, 1}, {0, 4, 5, 1}} {
			for _, shape := range [][]int{c[:], {c[0], c[2], c[1], c[3]}} {
				a, b, unit := shape[1], shape[2], shape[3]*dtype.Size()
				data := r.noise(shape[0] * a * b * unit)
				want := r.noise(len(data) + margin)
				out := r.upload(want)
				for at := range len(data) / unit {
					outer, i, j := at/(a*b), at/b%a, at%b
					copy(want[((outer*b+j)*a+i)*unit:], data[at*unit:][:unit])
				}
				r.must(r.stream.Transpose(out.Slice(0, len(data)), device.Array{DType: dtype, Shape: shape, Span: r.upload(data)}))
				r.same(fmt.Sprint(dtype, shape), r.read(out), want)
			}
		}
		r.reopen()
	}
}
