package host

// A pixel of a frame has only a few bytes, so copying one at a time is slow. Instead, a transposition takes the pixels
// in blocks of vectorBytes. A block's output is then a whole number of vectors, each made in the same way in every block.
const (
	vectorBytes = 16
	// mostShuffles bounds the vectors of a block, which are as many as the bytes of one pixel in all its frames.
	mostShuffles = 16
	// tileBlocks are few enough to stay in a core's first cache while each of their vectors is made in turn.
	tileBlocks = 32
	noPick     = 0x80
)

// shuffle makes one vector of a block's output from up to four vectors of its input.
type shuffle struct {
	to    int                  // the offset of the output
	from  [4]int               // the offsets of the inputs
	picks [4][vectorBytes]byte // for each byte of the output, its place in that input, or noPick
}

// take makes a byte of the output come from an offset. It reports false if that would need a fifth input.
// Offsets that are near each other must come in rising order.
func (s *shuffle) take(at, offset int, inputs *int) bool {
	for i := range *inputs {
		if place := offset - s.from[i]; place >= 0 && place < vectorBytes {
			s.picks[i][at] = byte(place)
			return true
		}
	}
	if *inputs == len(s.from) {
		return false
	}
	s.from[*inputs], s.picks[*inputs][at] = offset, 0
	*inputs++
	return true
}

// planShuffles fills in the shuffles of a transposition, and reports whether its pixels suit them.
func (t *transposition) planShuffles() bool {
	if !hasShuffle || t.frames*t.unit > mostShuffles {
		return false
	}
	for v := range t.frames * t.unit {
		s, inputs := &t.shuffles[v], 0
		for at := range vectorBytes {
			for i := range s.picks {
				s.picks[i][at] = noPick
			}
			to, from := t.offsets(v*vectorBytes + at)
			if s.to = to - at; !s.take(at, from, &inputs) {
				return false
			}
		}
	}
	return true
}

// offsets returns where a byte of the first block's output lies, and where it comes from.
func (t *transposition) offsets(n int) (to, from int) {
	plane, units := n%t.unit, n/t.unit
	if t.joins {
		return n, (units%t.frames*t.pixels+units/t.frames)*t.unit + plane
	}
	frame, pixel := units/vectorBytes, units%vectorBytes
	return (frame*t.pixels+pixel)*t.unit + plane, (pixel*t.frames+frame)*t.unit + plane
}

// shuffle transposes the first blocks of one stack. Vectors are read past a block's end, so it must not get the last.
func (t *transposition) shuffle(out, in []byte, blocks int) {
	outStep, inStep := vectorBytes*t.outStride, vectorBytes*t.inStride
	for first := 0; first < blocks; first += tileBlocks {
		for v := range t.frames * t.unit {
			shuffleBlocks(&out[first*outStep], &in[first*inStep], outStep, inStep, min(tileBlocks, blocks-first), &t.shuffles[v])
		}
	}
}
