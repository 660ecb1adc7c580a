package host

import "sync/atomic"

// splitter splits numbered pieces of work between its caller and a second goroutine, without allocating.
// If no processor is free for that goroutine, the caller does every piece and does not wait for it.
type splitter struct {
	do     func(piece int)
	pieces int
	next   atomic.Int64

	// offered is true while a second goroutine may join. The caller and the goroutines race to clear it.
	// If a goroutine wins, it has joined, and the caller waits for done. If the caller wins, nobody is waited for.
	// A goroutine that starts late finds it false and exits, or joins a later call, which is harmless.
	offered atomic.Bool
	done    chan struct{}
	join    func() // made once, since a new closure would allocate
}

func (s *splitter) init(do func(piece int)) {
	s.do, s.done = do, make(chan struct{}, 1)
	s.join = func() {
		if s.offered.Swap(false) {
			s.work()
			s.done <- struct{}{}
		}
	}
}

// share returns when each piece has been done once.
func (s *splitter) share(pieces int) {
	s.pieces = pieces
	s.next.Store(0)
	s.offered.Store(true)
	// Go's scheduler keeps the newest goroutine for the current processor, and others steal it only after some 50 µs.
	// Starting a second one pushes the first to the queue, where an idle processor takes it at once. Only one can join.
	go s.join()
	go s.join()
	s.work()
	if !s.offered.Swap(false) {
		<-s.done
	}
}

func (s *splitter) work() {
	for {
		piece := int(s.next.Add(1)) - 1
		if piece >= s.pieces {
			return
		}
		s.do(piece)
	}
}
