package main

import (
	"net"

	"github.com/replayring/replayring/internal/peer"
)

// callerCheck returns the check that keeps other users out of a server with no token, and warns of each listener
// on which this system cannot tell them apart. Those are open to every user of the machine.
func (s *server) callerCheck(probe func(net.Addr) error, lookup peer.Lookup) func(net.Conn) error {
	unchecked := map[string]bool{}
	for _, l := range s.listeners {
		if err := probe(l.Addr()); err != nil {
			unchecked[l.Addr().String()] = true
			s.log.Warn("this system cannot tell who is calling, so every user of this machine may read and change everything; set --token",
				"address", l.address, "reason", err)
		}
	}
	return func(conn net.Conn) error {
		if unchecked[conn.LocalAddr().String()] {
			return nil
		}
		return lookup.CheckOwn(conn)
	}
}
