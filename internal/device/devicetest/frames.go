package devicetest

import (
	"bytes"
	"slices"

	"github.com/replayring/replayring/internal/device"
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
