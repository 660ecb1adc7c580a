package main

import (
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
)

// proxy forwards loopback connections, and cuts some in the middle or at the end of a request or a reply.
type proxy struct {
	net.Listener
	target                  atomic.Pointer[string] // nil while there is no server
	oneIn                   int                    // one read in this many cuts its connection
	cutRequests, cutReplies atomic.Int64
	open, awaitingReply     atomic.Int64 // connections to the target; those that await a reply
}

// newProxy serves until it is closed.
func newProxy(oneIn int, random *rand.Rand) (*proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &proxy{Listener: listener, oneIn: oneIn}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go p.join(conn.(*net.TCPConn), forkRandom(random))
		}
	}()
	return p, nil
}

func (p *proxy) join(front *net.TCPConn, random *rand.Rand) {
	defer front.Close()
	target := p.target.Load()
	if target == nil {
		return
	}
	conn, err := net.Dial("tcp", *target)
	if err != nil {
		return
	}
	p.open.Add(1)
	defer p.open.Add(-1)
	back := conn.(*net.TCPConn)
	if random.IntN(2) == 0 {
		_ = back.SetLinger(0) // the server then sees a reset instead of EOF
	}
	var awaitingReply atomic.Int64
	setAwaiting := func(now int64) { p.awaitingReply.Add(now - awaitingReply.Swap(now)) }
	var requests sync.WaitGroup
	own := forkRandom(random)
	requests.Go(func() { p.forward(front, back, &p.cutRequests, own, func() { setAwaiting(1) }) })
	p.forward(back, front, &p.cutReplies, random, func() { setAwaiting(0) })
	requests.Wait()
	setAwaiting(0)
}

func (p *proxy) forward(from, to *net.TCPConn, cuts *atomic.Int64, random *rand.Rand, onRead func()) {
	defer from.Close()
	defer to.Close()
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		onRead()
		cut := random.IntN(p.oneIn) == 0
		if cut {
			cuts.Add(1)
			n = min(n, random.IntN(2*n))
		}
		if _, err := to.Write(buffer[:n]); err != nil || cut {
			return
		}
	}
}

// split returns a generator for another goroutine.
func forkRandom(random *rand.Rand) *rand.Rand {
	return rand.New(rand.NewPCG(random.Uint64(), random.Uint64()))
}
