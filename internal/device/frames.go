package device

// Frames describes the stacked frames of a batch of rows, for [Stream.Match].
//
// A row's frames are numbered through its stacks in turn, and each has a place in matches, row by row.
// That gets the number of the first equal frame before it in its own row; or else PerRow plus the number
// of the first equal frame of the row's previous row; or else NoMatch. Bytes are compared, never hashes.
type Frames struct {
	Width  int    // bytes of one frame, above 0
	Depth  int    // frames of one row in each stack
	Stacks []Span // of any alignment

	// Rows that are already stored are numbered from 0, and those of the batch follow.
	Ring     Span
	Stored   []int32 // PerRow slots of Ring for each stored row
	Previous []int32 // for each row of the batch: the number of an earlier row, or -1
}

// NoMatch marks a frame that equals none of those that it is compared with.
const NoMatch = -1

// PerRow returns how many frames a row has.
func (f *Frames) PerRow() int { return f.Depth * len(f.Stacks) }
