package broker

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/apiversions"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// request is a protocol.Message of kafka-go. Where kafka-go lacks the request, or its versions with topic ids, it is
// a kmsg.Request, whose Version is the newest to use. kmsg parses every reply, since it can give any reply's throttle
// time, and leaves a fetch's batches unparsed.
type request any

func apiKey(r request) protocol.ApiKey {
	if r, ok := r.(kmsg.Request); ok {
		return protocol.ApiKey(r.Key())
	}
	return r.(protocol.Message).ApiKey()
}

// oldestVersions are those that have what a source needs, where the oldest of all does not.
var oldestVersions = map[protocol.ApiKey]int16{
	protocol.Metadata:             4, // can leave a missing topic uncreated
	protocol.Fetch:                4, // lists aborted transactions
	protocol.OffsetForLeaderEpoch: 3, // is open to consumers
}

var errOldBroker = errors.New("the broker has no version of the request that a source can use")

// maxGreeting is the largest reply that is accepted from a peer that is not yet known to be a broker.
const maxGreeting = 1 << 20

// conn is a connection to one broker. It has one request in flight, and must be closed after an error.
type conn struct {
	net.Conn
	socket            net.Conn // the same, or what its TLS runs on
	address, clientID string
	versions          map[protocol.ApiKey]kmsg.ApiVersionsResponseApiKey // nil until the broker has listed them
	correlation       int32

	sessionEnd time.Time // when to stop using it, since its SASL session is about to expire; zero for never
	idleFrom   time.Time // when the broker reads from it again, which a throttle puts in the future
}

// Close does not take leave in TLS, which could block.
func (c *conn) Close() error { return c.socket.Close() }

// during runs work on the connection, and closes the connection if ctx ends first.
func (c *conn) during(ctx context.Context, work func() error) error {
	stop := context.AfterFunc(ctx, func() { c.Close() })
	err := work()
	switch {
	case !stop():
		return ctx.Err()
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("the broker hung up; if that goes on, check tls and sasl: %w", err)
	}
	return err
}

// learnVersions asks which versions of each request the broker has.
func (c *conn) learnVersions() error {
	response, err := c.exchange(&apiversions.Request{}, new([]byte))
	if err != nil {
		return err
	}
	listed := response.(*kmsg.ApiVersionsResponse)
	c.versions = map[protocol.ApiKey]kmsg.ApiVersionsResponseApiKey{}
	for _, api := range listed.ApiKeys {
		c.versions[protocol.ApiKey(api.ApiKey)] = api
	}
	return kafkaError(listed.ErrorCode)
}

// version returns the newest version of the request that both sides have.
func (c *conn) version(r request) (int16, error) {
	key := apiKey(r)
	if key == protocol.ApiVersions {
		return 0, nil
	}
	oldest, newest := oldestVersions[key], key.MaxVersion()
	if r, ok := r.(kmsg.Request); ok {
		newest = r.GetVersion()
	}
	theirs, listed := c.versions[key]
	if version := min(newest, theirs.MaxVersion); listed && version >= max(oldest, theirs.MinVersion) {
		return version, nil
	}
	return 0, fmt.Errorf("%w: want %d to %d", errOldBroker, oldest, newest)
}

// exchange sends a request and reads its reply into the buffer, whose memory the response shares.
func (c *conn) exchange(r request, buffer *[]byte) (kmsg.Response, error) {
	version, err := c.version(r)
	if err != nil {
		return nil, err
	}
	c.correlation++
	if err := c.write(r, version); err != nil {
		return nil, err
	}
	if err := c.readReply(buffer); err != nil {
		return nil, err
	}
	response, in := kmsg.ResponseForKey(int16(apiKey(r))), kbin.Reader{Src: *buffer}
	if response.SetVersion(version); response.IsFlexible() {
		kmsg.SkipTags(&in)
	}
	if err := response.ReadFrom(in.Src); err != nil {
		return nil, fmt.Errorf("the reply is not in Kafka's format: %w", err)
	}
	return response, nil
}

func (c *conn) write(r request, version int16) error {
	if r, ok := r.(kmsg.Request); ok {
		r.SetVersion(version)
		_, err := c.Write(kmsg.NewRequestFormatter(kmsg.FormatterClientID(c.clientID)).AppendRequest(nil, r, c.correlation))
		return err
	}
	if r, ok := r.(protocol.PreparedMessage); ok {
		r.Prepare(version)
	}
	return protocol.WriteRequest(c.Conn, version, c.correlation, c.clientID, r.(protocol.Message))
}

// readReply checks the header before it allocates. A web server's text would read as a size of gigabytes.
func (c *conn) readReply(buffer *[]byte) error {
	var head [8]byte
	if _, err := io.ReadFull(c.Conn, head[:]); err != nil {
		return err
	}
	size, correlation := int(int32(binary.BigEndian.Uint32(head[:])))-4, int32(binary.BigEndian.Uint32(head[4:]))
	if size < 0 || correlation != c.correlation || c.versions == nil && size > maxGreeting {
		return fmt.Errorf("%s is not a Kafka broker: it answered %q", c.address, head[:])
	}
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	_, err := io.ReadFull(c.Conn, *buffer)
	return err
}
