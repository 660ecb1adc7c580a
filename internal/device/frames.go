package device

// Frames describes the stacked frames of a batch of rows, for [Stream.Match], which finds the ones that need no storing.
//
// A row's frames are numbered from 0 to PerRow-1, one stack after another. Match writes a result for each frame, row by row:
//   - j, if frame j is the first earlier frame of the same row that equals it;
//   - otherwise PerRow+j, if frame j is the first frame of the previous row that equals it;
//   - otherwise NoMatch.
//
// Bytes are compared, never hashes.
type Frames struct {
	Width  int    // bytes of one frame, above 0
	Depth  int    // frames of one row in each stack
	Stacks []Span // of any alignment

	// A row's previous row is in the batch or already stored. The stored ones are numbered from 0, and the batch's follow.
	Ring     Span
	Stored   []int32 // PerRow slots of Ring for each stored row
	Previous []int32 // for each row of the batch: the number of an earlier row, or -1
}

// NoMatch is the result for a frame that equals none of those that it is compared with.
const NoMatch = -1

// PerRow returns how many frames a row has.
func (f *Frames) PerRow() int { return f.Depth * len(f.Stacks) }
