//go:build !purego && !race

package host

// vectorPixels is how many pixels of each frame the vector loops take at a time.
const vectorPixels = 16

// joinVectors does the first pixels of a join of some frames, whose pixels have unit bytes, and returns how many.
// It knows only the usual stack of four grey frames, which a plain loop would copy a byte at a time.
func joinVectors(out, in []byte, frames, unit int) (done int) {
	if done = vectorizable(in, frames, unit); done > 0 {
		joinFourBytes(&out[0], &in[0], len(in)/frames, done)
	}
	return done
}

// splitVectors is the reverse of joinVectors.
func splitVectors(out, in []byte, frames, unit int) (done int) {
	if done = vectorizable(in, frames, unit); done > 0 {
		splitFourBytes(&out[0], &in[0], len(in)/frames, done)
	}
	return done
}

func vectorizable(stack []byte, frames, unit int) (pixels int) {
	if frames != 4 || unit != 1 {
		return 0
	}
	return len(stack) / frames / vectorPixels * vectorPixels
}

// joinFourBytes and splitFourBytes do the first n pixels of four frames that have width bytes each.
// n is a positive multiple of vectorPixels.
//
//go:noescape
func joinFourBytes(stack, frames *byte, width, n int)

//go:noescape
func splitFourBytes(frames, stack *byte, width, n int)
