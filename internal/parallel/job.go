package parallel

import (
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

// longestSpin is how long a caller watches for its helpers' last pieces before it sleeps.
// A piece takes less than that, and waking a thread takes as much.
const longestSpin = 50 * time.Microsecond

// job is a loop whose pieces are taken in turn, by its caller and by helpers. It can be used again.
type job struct {
	do       func(from, to int)
	help     func() // join, made once since a method value allocates
	n, piece int

	next atomic.Int64 // the first iteration that nobody has taken
	// vacancies is how many helpers may still join. A goroutine that starts late finds none and exits,
	// or joins a later use of the job, which is harmless.
	vacancies atomic.Int64
	finished  atomic.Int64        // how many helpers have joined and run out of pieces
	helpers   sync.WaitGroup      // counts the vacancies, and the helpers at work
	failure   atomic.Pointer[any] // what a piece panicked with, and where

	panicsOnFault bool // the caller's debug.SetPanicOnFault, which its helpers take on
}

// spread returns when each iteration has been done once.
func (j *job) spread(n, piece, helpers int) {
	j.n, j.piece = n, piece
	j.panicsOnFault = debug.SetPanicOnFault(false)
	debug.SetPanicOnFault(j.panicsOnFault)
	j.next.Store(0)
	j.finished.Store(0)
	j.helpers.Add(helpers)
	j.vacancies.Store(int64(helpers))
	// Go's scheduler keeps the newest goroutine for the current core, and others steal it only after some 50 µs.
	// One goroutine too many pushes the rest to the queue, where idle cores take them at once.
	for range helpers + 1 {
		go j.help()
	}
	j.work()

	absent := int(max(j.vacancies.Swap(0), 0))
	j.helpers.Add(-absent)
	for began := time.Now(); int(j.finished.Load()) < helpers-absent; {
		if time.Since(began) > longestSpin {
			break
		}
	}
	j.helpers.Wait()
	if failure := j.failure.Swap(nil); failure != nil {
		panic(*failure)
	}
}

func (j *job) join() {
	if j.vacancies.Add(-1) >= 0 {
		debug.SetPanicOnFault(j.panicsOnFault)
		j.work()
		j.finished.Add(1)
		j.helpers.Done()
	}
}

// work does pieces until none is left, or one panics.
func (j *job) work() {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }: // a fault that the caller has asked to handle
			j.failure.Store(new(any(cause)))
		default:
			j.failure.Store(new(any(fmt.Sprintf("%v\n\n%s", cause, debug.Stack()))))
		}
	}()
	for {
		from := int(j.next.Add(int64(j.piece))) - j.piece
		if from >= j.n {
			return
		}
		j.do(from, min(from+j.piece, j.n))
	}
}
