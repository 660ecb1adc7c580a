package local

import (
	"crypto/rand"
	"time"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
)

const (
	maxTickets = 4096 // bounds the unused ones: a client on another machine asks for a ticket, and cannot use it
	ticketLife = time.Minute
)

// tickets carries access control from HTTP to the socket, which any process on the machine can connect to.
// A ticket is a random text that opens one session, with the rights of the request that asked for it.
type tickets struct {
	grants map[string]grant
	issued [maxTickets]string // a ring, in which a new ticket cancels the oldest
	next   int
}

type grant struct {
	service session.Service
	expires time.Time
}

func (t *tickets) issue(service session.Service) string {
	ticket := rand.Text()
	delete(t.grants, t.issued[t.next])
	t.grants[ticket] = grant{service, time.Now().Add(ticketLife)}
	t.issued[t.next], t.next = ticket, (t.next+1)%maxTickets
	return ticket
}

func (t *tickets) redeem(ticket string) (session.Service, error) {
	g, issued := t.grants[ticket]
	delete(t.grants, ticket)
	if !issued || time.Now().After(g.expires) {
		return nil, fault.Unauthorized.Errorf("the ticket is unknown, used or expired; POST /v1/local gives one")
	}
	return g.service, nil
}
