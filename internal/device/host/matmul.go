package host

import (
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// tilesPerClockRead is how many tiles are multiplied between checks of the deadline. They take under a millisecond.
const tilesPerClockRead = 16

func (s *stream) MatMul(out, a, b device.Array, deadline time.Time) error {
	z, x, y := vectorOf(&out), vectorOf(&a), vectorOf(&b)
	if z.n == 0 {
		return nil
	}
	batch := len(out.Shape) - 2
	p := product{m: out.Shape[batch], k: a.Shape[batch+1], n: out.Shape[batch+1], deadline: deadline}
	if p.k == 0 {
		clear(out.Host[:z.n*z.dtype.Size()])
		return nil
	}
	for i := range z.n / (p.m * p.n) {
		left := x.slice(broadcastIndex(i, out.Shape[:batch], a.Shape)*p.m*p.k, p.m*p.k)
		right := y.slice(broadcastIndex(i, out.Shape[:batch], b.Shape)*p.k*p.n, p.k*p.n)
		if err := s.multiply(&p, z.slice(i*p.m*p.n, p.m*p.n), left, right); err != nil {
			return err
		}
	}
	return nil
}

// broadcastIndex returns which matrix of an input goes into the output's matrix with this index.
// batch is the output's leading axes, and shape is the input's.
func broadcastIndex(index int, batch, shape []int) int {
	flat, stride := 0, 1
	for axis := len(batch) - 1; axis >= 0; axis-- {
		if shape[axis] > 1 {
			flat += index % batch[axis] * stride
		}
		index /= batch[axis]
		stride *= shape[axis]
	}
	return flat
}

// product is the state of one MatMul.
type product struct {
	m, k, n  int
	deadline time.Time
	tiles    int
}

// overdue counts a tile, and now and then checks whether the deadline has passed.
func (p *product) overdue() bool {
	p.tiles++
	return p.tiles%tilesPerClockRead == 0 && !p.deadline.IsZero() && time.Until(p.deadline) < 0
}

// multiply computes one matrix by tiles of the accumulator's dtype. Each sum takes its terms in order.
func (s *stream) multiply(p *product, out, a, b vector) error {
	for i := 0; i < p.m; i += tileSide {
		for j := 0; j < p.n; j += tileSide {
			m, n := min(tileSide, p.m-i), min(tileSide, p.n-j)
			sums := s.tiles[0].vector(device.Accumulator(out.dtype), m*n)
			clear(elements[uint64](sums))
			for l := 0; l < p.k; l += tileSide {
				if p.overdue() {
					return device.ErrDeadline
				}
				k := min(tileSide, p.k-l)
				x, y := s.tiles[1].load(a, i*p.k+l, p.k, m, k), s.tiles[2].load(b, l*p.n+j, p.n, k, n)
				if sums.dtype == tensor.Float64 {
					addProduct(elements[float64](sums), elements[float64](x), elements[float64](y), k, n)
				} else { // wrapping sums have the same bits with or without a sign
					addProduct(elements[uint64](sums), elements[uint64](x), elements[uint64](y), k, n)
				}
			}
			for row := range m {
				cast(out.slice((i+row)*p.n+j, n), sums.slice(row*n, n))
			}
		}
	}
	return nil
}

// load widens the block of a matrix that starts at its nth element. The matrix's rows are pitch elements long.
func (t *tile) load(matrix vector, nth, pitch, rows, columns int) vector {
	if columns == pitch {
		return t.widen(device.Accumulator(matrix.dtype), matrix.slice(nth, rows*columns))
	}
	block := t.vector(device.Accumulator(matrix.dtype), rows*columns)
	for row := range rows {
		cast(block.slice(row*columns, columns), matrix.slice(nth+row*pitch, columns))
	}
	return block
}

// addProduct adds a [m, k] times b [k, n] to sums [m, n].
// Each product is converted, which forbids the compiler to fuse it with its addition.
//
//nolint:unconvert // see above
func addProduct[T number](sums, a, b []T, k, n int) {
	for ; len(sums) > 0; sums, a = sums[n:], a[k:] {
		z, l := sums[:n], 0
		for ; l+4 <= k; l += 4 {
			a0, a1, a2, a3 := a[l], a[l+1], a[l+2], a[l+3]
			b0, b1, b2, b3 := b[l*n:][:n], b[(l+1)*n:][:n], b[(l+2)*n:][:n], b[(l+3)*n:][:n]
			for j := range z {
				z[j] = z[j] + T(a0*b0[j]) + T(a1*b1[j]) + T(a2*b2[j]) + T(a3*b3[j])
			}
		}
		for ; l < k; l++ {
			for j, y := range b[l*n:][:n] {
				z[j] += T(a[l] * y)
			}
		}
	}
}
