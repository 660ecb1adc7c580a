package parallel

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

func withCores(t *testing.T, n int) {
	before := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestEachIterationIsDoneOnce(t *testing.T) {
	count := NewLoop(func(counts *[]int, from, to int) {
		for i := from; i < to; i++ {
			(*counts)[i]++
		}
		runtime.Gosched() // lets helpers join
	})
	for _, cores := range []int{1, 2, 3, 8} {
		withCores(t, cores)
		var callers sync.WaitGroup
		for share := 1; share < 40; share += 6 {
			callers.Go(func() {
				for n := range 120 {
					if counts := count.Run(make([]int, n), n, share); !slices.Equal(counts, slices.Repeat([]int{1}, n)) {
						t.Errorf("%d cores, shares of %d: the iterations were done %v times", cores, share, counts)
					}
				}
			})
		}
		callers.Wait()
	}
}

// Each iteration waits for all the others, so this ends only if every core has a worker.
func TestALongLoopGetsEveryCore(t *testing.T) {
	withCores(t, 8)
	var met sync.WaitGroup
	met.Add(8)
	NewLoop(func(*struct{}, int, int) { met.Done(); met.Wait() }).Run(struct{}{}, 8, 1)
	if got := Workers(1000, 1); got != 8 {
		t.Errorf("%d workers on 8 cores", got)
	}
}

func TestAShortLoopIsOneCall(t *testing.T) {
	withCores(t, 8)
	calls := NewLoop(func(calls *[][2]int, from, to int) { *calls = append(*calls, [2]int{from, to}) }).Run(nil, 199, 100)
	if !slices.Equal(calls, [][2]int{{0, 199}}) {
		t.Errorf("the body was called for %v", calls)
	}
}

func TestAPanicReachesTheCallerAfterAllWorkHasEnded(t *testing.T) {
	withCores(t, 4)
	for failing := range 4 {
		var met sync.WaitGroup
		var ended atomic.Int64
		met.Add(4)
		loop := NewLoop(func(_ *struct{}, from, _ int) {
			met.Done()
			met.Wait()
			if from == failing {
				panic("broken")
			}
			runtime.Gosched()
			ended.Add(1)
		})
		func() {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.HasPrefix(got, "broken") || !strings.Contains(got, "parallel_test.go") || ended.Load() != 3 {
					t.Errorf("%d other iterations had ended at the panic %q", ended.Load(), got)
				}
			}()
			loop.Run(struct{}{}, 4, 1)
		}()
	}
}
