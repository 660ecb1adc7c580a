package broker

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	defaultClientID = "replayring"
	requestTimeout  = 30 * time.Second
	dialTimeout     = 10 * time.Second
	// maxIdle is how long an unused connection is trusted. Brokers and load balancers drop them after some minutes.
	maxIdle = time.Minute
)

// pool holds a source's connections. It stands in for kafka-go's Transport, which ignores throttling and the end of
// a SASL session, asks only the listed brokers for metadata, and gives up on them after its MetadataTTL.
type pool struct {
	clientID string
	tls      *tls.Config // nil for plain text
	login    *login      // nil for none
	dial     func(ctx context.Context, network, address string) (net.Conn, error)

	mu             sync.Mutex
	idle           []*conn
	throttledUntil map[quota]time.Time
}

// quota is a kind of request to one broker. Each is throttled apart, so that fetching never holds up a heartbeat.
type quota struct {
	address string
	key     protocol.ApiKey
}

func newPool(config Config) (*pool, error) {
	p := &pool{
		clientID: cmp.Or(config.ClientID, defaultClientID), dial: (&net.Dialer{Timeout: dialTimeout}).DialContext,
		throttledUntil: map[quota]time.Time{},
	}
	var tlsErr, saslErr error
	if config.TLS != nil {
		p.tls, tlsErr = config.TLS.config()
	}
	if config.SASL != nil {
		p.login, saslErr = config.SASL.login(config.TLS != nil)
	}
	errs := []error{tlsErr, saslErr}
	for _, address := range config.Brokers {
		errs = append(errs, p.login.allows(address))
	}
	return p, cmp.Or(errs...)
}

// call sends a request to the broker at the address.
func call[Response kmsg.Response](ctx context.Context, p *pool, address string, r request) (Response, error) {
	response, err := p.roundTrip(ctx, address, r, new([]byte))
	typed, _ := response.(Response)
	return typed, err
}

// roundTrip first waits for as long as the broker has asked such requests to (KIP-219). It then gives up after
// requestTimeout, unless ctx has a deadline. The response shares the buffer's memory.
func (p *pool) roundTrip(ctx context.Context, address string, r request, buffer *[]byte) (response kmsg.Response, err error) {
	q := quota{address, apiKey(r)}
	if wait := p.throttle(q); wait > 0 {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, requestTimeout)
		defer cancel()
	}
	c, err := p.take(ctx, address)
	if err == nil {
		err = c.during(ctx, func() (err error) { response, err = c.exchange(r, buffer); return err })
		p.put(c, q, response, err)
	}
	if err != nil {
		return nil, fmt.Errorf("%v request to %s: %w", q.key, address, err)
	}
	return response, nil
}

func (p *pool) throttle(q quota) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Until(p.throttledUntil[q])
}

// take returns a connection for the caller alone.
func (p *pool) take(ctx context.Context, address string) (*conn, error) {
	if c := p.takeIdle(address); c != nil {
		return c, nil
	}
	return p.connect(ctx, address)
}

// takeIdle prefers the connection that was used last, so that those which are not needed expire.
func (p *pool) takeIdle(address string) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	p.closeIdle(func(c *conn) bool {
		return now.Sub(c.idleFrom) > maxIdle || !c.sessionEnd.IsZero() && now.After(c.sessionEnd)
	})
	for i, c := range slices.Backward(p.idle) {
		if c.address == address && !now.Before(c.idleFrom) {
			p.idle = slices.Delete(p.idle, i, i+1)
			return c
		}
	}
	return nil
}

// put takes a connection back, with the outcome of its request.
func (p *pool) put(c *conn, q quota, response kmsg.Response, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		c.Close()
		if isConnectionLost(err) { // the broker's other connections have most likely gone too
			p.closeIdle(func(other *conn) bool { return other.address == c.address })
		}
		return
	}
	wait := throttleTime(response)
	if c.idleFrom = time.Now().Add(wait); wait > 0 && c.idleFrom.After(p.throttledUntil[q]) {
		p.throttledUntil[q] = c.idleFrom
	}
	p.idle = append(p.idle, c)
}

// throttleTime is how long the response asks the client to wait. Before Kafka 2.0, the broker has already waited.
func throttleTime(response kmsg.Response) time.Duration {
	if response, ok := response.(kmsg.ThrottleResponse); ok {
		if millis, clientWaits := response.Throttle(); clientWaits && millis > 0 {
			return time.Duration(millis) * time.Millisecond
		}
	}
	return 0
}

// closeIdle needs p.mu.
func (p *pool) closeIdle(chosen func(*conn) bool) {
	p.idle = slices.DeleteFunc(p.idle, func(c *conn) bool {
		if !chosen(c) {
			return false
		}
		c.Close()
		return true
	})
}

// Close closes the connections. It must follow the end of every request.
func (p *pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closeIdle(func(*conn) bool { return true })
}

func (p *pool) connect(ctx context.Context, address string) (*conn, error) {
	if err := p.login.allows(address); err != nil {
		return nil, err
	}
	socket, err := p.dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: socket, socket: socket, address: address, clientID: p.clientID}
	if p.tls != nil {
		config := p.tls.Clone()
		host, _, _ := net.SplitHostPort(address)
		config.ServerName = cmp.Or(config.ServerName, host)
		c.Conn = tls.Client(socket, config)
	}
	err = c.during(ctx, c.learnVersions)
	if err == nil && p.login != nil {
		err = c.during(ctx, func() error { return p.login.authenticate(ctx, c) })
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}
