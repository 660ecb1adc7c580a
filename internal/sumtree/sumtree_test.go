package sumtree

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
)

func treeOf(n int, masses ...float64) *Tree {
	t := New(n, make([]float64, Floats(n)))
	for slot, mass := range masses {
		t.Set(int32(slot), mass)
	}
	t.Rebuild()
	return t
}

func find(t *Tree, point float64) int32 {
	slots := []int32{99}
	t.Find([]float64{point}, slots)
	return slots[0]
}

func TestAPointAtTheTotalFindsTheLastRowWithMass(t *testing.T) {
	for _, capacity := range []int{8, 9, 1000} {
		for _, point := range []float64{3, 4, math.Inf(1)} {
			if got := find(treeOf(capacity, 1, 1, 1), point); got != 2 {
				t.Errorf("capacity %d, point %v: slot %d, want 2", capacity, point, got)
			}
		}
	}
}

func TestASlotWithoutMassIsNeverFound(t *testing.T) {
	tree := treeOf(100, 0, 3, 0, 1)
	for point, want := range map[float64]int32{0: 1, 2.999: 1, 3: 3, 4: 3} {
		if got := find(tree, point); got != want {
			t.Errorf("point %v: slot %d, want %d", point, got, want)
		}
	}
}

// Whole masses make every sum exact, so the tree must agree with a running sum to the last bit.
func TestTreeAgreesWithARunningSum(t *testing.T) {
	for _, n := range []int{1, 7, 8, 9, 64, 65, 513, 5000} {
		random := rand.New(rand.NewPCG(uint64(n), 0))
		tree, masses := treeOf(n), make([]float64, n)
		for round := range 60 {
			slots := []int32{-1}
			for range 1 + random.IntN(1+round*round/20) {
				slot := random.IntN(n)
				masses[slot] = float64(random.IntN(3) * random.IntN(1000))
				tree.Set(int32(slot), masses[slot])
				slots = append(slots, int32(slot))
			}
			tree.Refresh(slots)
			sum := 0.0
			for slot, mass := range masses {
				if got := tree.before(int32(slot)); got != sum {
					t.Fatalf("n %d: %v before slot %d, want %v", n, got, slot, sum)
				}
				if mass > 0 && (find(tree, sum) != int32(slot) || find(tree, sum+mass-0.5) != int32(slot)) {
					t.Fatalf("n %d: slot %d is not found from %v to %v", n, slot, sum, sum+mass)
				}
				sum += mass
			}
			positive := slices.DeleteFunc(slices.Clone(masses), func(mass float64) bool { return mass == 0 })
			if tree.Total() != sum || round > 20 && sum > 0 && tree.Least() != slices.Min(positive) {
				t.Fatalf("n %d: total %v and least %v, want %v and the least of %v", n, tree.Total(), tree.Least(), sum, positive)
			}
		}
		if tree.Clear(); tree.Total() != 0 || tree.Least() != 0 {
			t.Fatalf("n %d: total %v and least %v after Clear", n, tree.Total(), tree.Least())
		}
	}
}

func TestEveryArchitectureFindsTheSameSlots(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	masses := make([]float64, 5000)
	for i := range masses {
		masses[i] = float64(random.IntN(2)) * math.Exp(10*random.NormFloat64())
	}
	tree, points := treeOf(len(masses), masses...), make([]float64, 20000)
	for i := range points { // on the boundaries, where rounding decides
		points[i] = tree.before(int32(i/4)) * (1 + float64(i%4-1)*0x1p-53)
	}
	got, want, rest := make([]int32, len(points)), make([]int32, len(points)), slices.Clone(points)
	tree.Find(points, got)
	for _, level := range slices.Backward(tree.sums) {
		descendPortably(level, rest, want)
	}
	if !slices.Equal(got, want) || slices.ContainsFunc(got, func(slot int32) bool { return masses[slot] == 0 }) {
		t.Error("the slots differ, or one has no mass")
	}
}

// list is a Source.
type list struct {
	tree *Tree
	of   []float64
}

func (m list) SetLeaves(slots []int32) {
	for _, slot := range slots {
		m.tree.Set(slot, m.of[slot])
	}
}

func TestAnUpdateOnAnyNumberOfCoresGivesTheTreeThatARebuildDoes(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	random := rand.New(rand.NewPCG(1, 0))
	for _, n := range []int{1, 512, 513, 4097, 300_000} {
		source := list{treeOf(n), make([]float64, n)}
		source.tree.Least()
		for _, cores := range []int{1, 2, 3, 8} {
			runtime.GOMAXPROCS(cores)
			slots := make([]int32, cores*updateShare+1)
			for i := range slots {
				slots[i] = random.Int32N(int32(n))
				source.of[slots[i]] = float64(random.IntN(4)) * random.Float64()
			}
			source.tree.Update(slots, source)
			want := treeOf(n, source.of...)
			want.Least()
			if !slices.EqualFunc(source.tree.sums, want.sums, slices.Equal) || !slices.EqualFunc(source.tree.least, want.least, slices.Equal) {
				t.Fatalf("%d slots, %d cores: the trees differ", n, cores)
			}
		}
	}
}

// before returns the sum of the masses of the slots below slot, as the tree adds them up.
func (t *Tree) before(slot int32) (sum float64) {
	for _, level := range t.sums {
		for _, mass := range level[slot>>3][:slot&7] {
			sum += mass
		}
		slot >>= 3
	}
	return sum
}
