package host

import (
	"bytes"
	"slices"

	"github.com/replayring/replayring/internal/device"
)

// distinctFrame is a frame that later ones are compared with. match is the result for the next frame that equals it.
type distinctFrame struct {
	data  []byte
	match int
}

func (s *stream) Match(f device.Frames, matches []int16) error {
	if file := fileAt(uintptr(f.Ring.Start())); file != nil {
		return s.guard(file, func() { matchFrames(&f, matches) })
	}
	matchFrames(&f, matches)
	return nil
}

// matchFrames compares each frame with every distinct content once, since stacked frames mostly repeat each other.
func matchFrames(f *device.Frames, matches []int16) {
	perRow := f.PerRow()
	known := make([]distinctFrame, 0, 2*perRow)
	for row, previous := range f.Previous {
		known = appendDistinct(known[:0], f, int(previous), matches)
		for frame := range perRow {
			data := batchFrame(f, row, frame)
			i := slices.IndexFunc(known, func(k distinctFrame) bool { return bytes.Equal(k.data, data) })
			if i < 0 {
				i, known = len(known), append(known, distinctFrame{data, device.NoMatch})
			}
			matches[row*perRow+frame] = int16(known[i].match)
			// A match in the same row takes precedence, so the row's later copies of this content point to this frame.
			if known[i].match == device.NoMatch || known[i].match >= perRow {
				known[i].match = frame
			}
		}
	}
}

// appendDistinct adds the previous row's frames, without those that repeat an earlier frame of that row.
// A stored frame is a repeat if it has an earlier frame's slot. A frame of the batch is one if it matched within its own row.
func appendDistinct(known []distinctFrame, f *device.Frames, previous int, matches []int16) []distinctFrame {
	perRow := f.PerRow()
	inBatch := previous - len(f.Stored)/perRow
	for frame := 0; previous >= 0 && frame < perRow; frame++ {
		if inBatch < 0 {
			if slots := f.Stored[previous*perRow:]; !slices.Contains(slots[:frame], slots[frame]) {
				known = append(known, distinctFrame{f.Ring.Host[int(slots[frame])*f.Width:][:f.Width], perRow + frame})
			}
		} else if match := int(matches[inBatch*perRow+frame]); match == device.NoMatch || match >= perRow {
			known = append(known, distinctFrame{batchFrame(f, inBatch, frame), perRow + frame})
		}
	}
	return known
}

func batchFrame(f *device.Frames, row, frame int) []byte {
	return f.Stacks[frame/f.Depth].Host[(row*f.Depth+frame%f.Depth)*f.Width:][:f.Width]
}
