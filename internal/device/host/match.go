package host

import (
	"bytes"

	"github.com/replayring/replayring/internal/device"
)

func (s *stream) Match(f device.Frames, matches []int16) error {
	perRow := f.PerRow()
	frames := make([][]byte, 2*perRow) // a row's own, then those of its previous row
	for row, previous := range f.Previous {
		listFrames(&f, len(f.Stored)/perRow+row, frames[:perRow])
		if previous >= 0 {
			listFrames(&f, int(previous), frames[perRow:])
		}
		for frame := range perRow {
			matches[row*perRow+frame] = f.FirstMatch(row, frame, func(candidate int) bool {
				return bytes.Equal(frames[candidate], frames[frame])
			})
		}
	}
	return nil
}

// listFrames fills frames with those of the row with that number.
func listFrames(f *device.Frames, row int, frames [][]byte) {
	inBatch := row - len(f.Stored)/len(frames)
	for i := range frames {
		if inBatch < 0 {
			frames[i] = f.Ring.Host[int(f.Stored[row*len(frames)+i])*f.Width:][:f.Width]
		} else {
			frames[i] = f.Stacks[i/f.Depth].Host[(inBatch*f.Depth+i%f.Depth)*f.Width:][:f.Width]
		}
	}
}
