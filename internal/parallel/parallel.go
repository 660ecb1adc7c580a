// Package parallel spreads long loops over the processor's cores. A short loop stays on its caller's goroutine.
package parallel

import (
	"runtime"
	"sync"
)

// piecesPerShare is how finely a loop is cut. Workers start at different times, and small pieces let them end together.
const piecesPerShare = 4

// Workers returns how many goroutines are worth using for n iterations, if each should have a share of them or more.
func Workers(n, share int) int {
	if n < 2*share {
		return 1
	}
	return min(n/share, runtime.GOMAXPROCS(0))
}

// Loop is a loop whose iterations do not depend on each other. It is safe for concurrent use.
// Its body takes arguments of type A where a closure would capture them, so that a run allocates nothing.
type Loop[A any] struct{ runs sync.Pool }

// NewLoop returns the loop whose body does the iterations from one number up to, but not including, another.
// Several calls of body may share args at once, and what they compute must not depend on how the loop is cut.
func NewLoop[A any](body func(args *A, from, to int)) *Loop[A] {
	return &Loop[A]{sync.Pool{New: func() any {
		r := new(run[A])
		r.do, r.help = func(from, to int) { body(&r.args, from, to) }, r.join
		return r
	}}}
}

// Run does each of n iterations once, and returns args as the body has left them. A share is the number of iterations
// that repays waking another core: some 50 µs of work. A panic of the body reaches the caller, once no worker is left.
//
// The caller works too, and never waits for a helper to start. If all cores are busy, it does the whole loop.
func (l *Loop[A]) Run(args A, n, share int) A {
	r := l.runs.Get().(*run[A])
	r.args = args
	if workers := Workers(n, share); workers > 1 {
		r.spread(n, max(1, share/piecesPerShare), workers-1)
	} else {
		r.do(0, n)
	}
	args, r.args = r.args, *new(A)
	l.runs.Put(r)
	return args
}

// run is one call of Run.
type run[A any] struct {
	args A
	job
}
