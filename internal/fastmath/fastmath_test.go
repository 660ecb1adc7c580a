package fastmath

import (
	"math"
	"math/rand/v2"
	"testing"
)

func pow(x, unit, y float64) float64 {
	into := []float64{-1, -1}
	Pow(into, []float64{3, x}, unit, y)
	return into[1]
}

func TestPowAgreesWithPackageMath(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 100_000 {
		x, y := math.Exp2(random.Float64()*280-150), random.Float64()*12-6
		if got, want := pow(x, 1, y), math.Pow(x, y); !(math.Abs(got/want-1) < 3e-12) {
			t.Fatalf("%v^%v is %v, want %v", x, y, got, want)
		}
		unit := math.Exp2(random.Float64()*20 - 10)
		if got, want := pow(x, unit, y), math.Pow(x/unit, y); !(math.Abs(got/want-1) < 6e-12) || pow(x, x, y) != 1 {
			t.Fatalf("(%v/%v)^%v is %v, want %v; with itself as the unit it is %v", x, unit, y, got, want, pow(x, x, y))
		}
	}
}

func TestPowIsExactWhereUsersExpectIt(t *testing.T) {
	for _, c := range [][3]float64{{1, 0.6, 1}, {16, 0.5, 4}, {0.25, -0.5, 2}, {3.7, 0, 1}, {3.7, 1, 3.7}, {0, 0, 0}, {2, 1e30, 0x1p1000}, {2, -1e30, 0x1p-1000}} {
		if got := pow(c[0], 1, c[1]); got != c[2] {
			t.Errorf("%v^%v is %v, want %v", c[0], c[1], got, c[2])
		}
	}
}
