package api

import (
	"errors"
	"fmt"
	"sync/atomic"
)

// seats bounds what waiting requests hold. They wait for other requests, so those must always find a connection
// and room for their bodies. A request that gets no seat has had its attempt, and is told to try again.
type seats struct {
	maxBytes, maxConnections int64
	bytes, connections       atomic.Int64
}

// limit leaves room for any plain body, with what its JSON decodes to, and an eighth of the connections.
func (s *seats) limit(inFlight int64, config Config) {
	s.maxBytes = inFlight - 2*int64(config.MaxBody)
	s.maxConnections = int64(max(1, config.MaxConnections-(config.MaxConnections+7)/8))
}

// errNoConnectionToSpare ends a refusal whose connection is closed, so that another client can have it.
var errNoConnectionToSpare = errors.New("the rest are kept for those that can go on (--max-connections, ulimit -n)")

func (s *seats) takeBytes(size int) error {
	if held := s.bytes.Add(int64(size)); size > 0 && held > s.maxBytes {
		s.bytes.Add(-int64(size))
		return fmt.Errorf("waiting requests hold %d bytes of bodies and this one has %d, and beyond %d the room is kept for those that can go on (--max-in-flight)",
			held-int64(size), size, s.maxBytes)
	}
	return nil
}

func (s *seats) takeConnection() error {
	limit := min(s.maxConnections, int64(descriptorLimit()/2))
	if s.connections.Add(1) > limit {
		s.connections.Add(-1)
		return fmt.Errorf("waiting requests hold %d connections, and %w", limit, errNoConnectionToSpare)
	}
	return nil
}

// take seats a request with a body of this size. It may hold one of the HTTP connections too.
func (s *seats) take(size int, hasConnection bool) error {
	if !hasConnection {
		return s.takeBytes(size)
	}
	if err := s.takeConnection(); err != nil {
		return err
	}
	err := s.takeBytes(size)
	if err != nil {
		s.connections.Add(-1)
	}
	return err
}

func (s *seats) leave(size int, hasConnection bool) {
	if s.bytes.Add(-int64(size)); hasConnection {
		s.connections.Add(-1)
	}
}

// Take implements graph.Seat for a request over HTTP.
func (b *body) Take() error { return b.pool.seats.take(b.held(), true) }

// Leave implements graph.Seat.
func (b *body) Leave() { b.pool.seats.leave(b.held(), true) }

// Take implements graph.Seat for a session's call. Those on shared memory need no share of their own: a client that gets none uses its connection.
func (s *sessionService) Take() error {
	return s.buffers.seats.take(s.bodyBytes, s.giveUpConnection != nil)
}

// Leave implements graph.Seat.
func (s *sessionService) Leave() { s.buffers.seats.leave(s.bodyBytes, s.giveUpConnection != nil) }
