package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/listoffsets"
	"github.com/segmentio/kafka-go/protocol/metadata"
)

const (
	clientID       = "replayring"
	requestTimeout = 30 * time.Second
	metadataTTL    = time.Second // a moved leader stalls its partition for up to this long
)

// Isolation levels, as the protocol numbers them.
const (
	readUncommitted int8 = iota
	readCommitted
)

// client makes one source's requests.
type client struct {
	topic      string
	brokers    net.Addr
	transport  *kafka.Transport
	closeConns context.CancelFunc
}

func newClient(config Source) (*client, error) {
	transport := &kafka.Transport{ClientID: clientID, MetadataTTL: metadataTTL, MetadataTopics: []string{config.Topic}}
	if config.DeadLetterTopic != "" {
		transport.MetadataTopics = append(transport.MetadataTopics, config.DeadLetterTopic)
	}
	var tlsErr, saslErr error
	if config.TLS != nil {
		transport.TLS, tlsErr = config.TLS.config()
	}
	if config.SASL != nil {
		transport.SASL, saslErr = config.SASL.mechanism()
	}
	if err := cmp.Or(tlsErr, saslErr); err != nil {
		return nil, err
	}
	open, closeConns := context.WithCancel(context.Background())
	transport.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &brokerConn{Conn: conn, stopWatching: context.AfterFunc(open, func() { conn.Close() })}, nil
	}
	return &client{topic: config.Topic, brokers: kafka.TCP(config.Brokers...), transport: transport, closeConns: closeConns}, nil
}

// brokerConn is a connection that is closed when its client is. kafka-go by itself keeps the connection of
// a cancelled request open until the request's deadline.
type brokerConn struct {
	net.Conn
	stopWatching func() bool // for the client to close
	checked      bool        // the first byte has passed
}

// Read fails if the peer's first byte starts neither a Kafka reply under 16 MiB nor a TLS record. Given a web
// server's address, kafka-go would read its text as lengths and allocate gigabytes.
func (c *brokerConn) Read(b []byte) (int, error) {
	const tlsAlert, tlsHandshake = 0x15, 0x16
	n, err := c.Conn.Read(b)
	if n > 0 && !c.checked {
		if b[0] != 0 && b[0] != tlsAlert && b[0] != tlsHandshake {
			return 0, fmt.Errorf("%s is not a Kafka broker: it answered %.16q", c.RemoteAddr(), b[:n])
		}
		c.checked = true
	}
	return n, err
}

func (c *brokerConn) Close() error {
	c.stopWatching()
	return c.Conn.Close()
}

func (c *client) close() {
	c.transport.CloseIdleConnections()
	c.closeConns()
}

// call sends a request to the right broker for it. It gives up after requestTimeout, unless ctx has a deadline.
func call[Response protocol.Message](ctx context.Context, c *client, request protocol.Message) (none Response, _ error) {
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, requestTimeout)
		defer cancel()
	}
	response, err := c.transport.RoundTrip(ctx, c.brokers, request)
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		err = fmt.Errorf("the broker hung up; if that goes on, check tls and sasl: %w", err)
	}
	if err != nil {
		return none, fmt.Errorf("%v request to %s: %w", request.ApiKey(), c.brokers, err)
	}
	return response.(Response), nil
}

// kafkaError returns the error for the first of a response's error codes that is set, or nil.
func kafkaError(codes ...int16) error {
	if code := cmp.Or(codes...); code != 0 {
		return kafka.Error(code)
	}
	return nil
}

// partitionCount reads kafka-go's cached metadata. It never creates the topic.
func (c *client) partitionCount(ctx context.Context, topic string) (int32, error) {
	response, err := call[*metadata.Response](ctx, c, &metadata.Request{TopicNames: []string{topic}})
	if err != nil {
		return 0, err
	}
	found := response.Topics[0]
	if found.ErrorCode == 0 && len(found.Partitions) == 0 {
		found.ErrorCode = int16(kafka.UnknownTopicOrPartition)
	}
	if err := kafkaError(found.ErrorCode); err != nil {
		return 0, fmt.Errorf("topic %q: %w", topic, err)
	}
	return int32(len(found.Partitions)), nil
}

// listOffset returns a partition's kafka.FirstOffset, or its kafka.LastOffset, which is one past its last record.
func (c *client) listOffset(ctx context.Context, partition int32, which int64, isolation int8) (int64, error) {
	response, err := call[*listoffsets.Response](ctx, c, &listoffsets.Request{
		ReplicaID:      -1,
		IsolationLevel: isolation,
		Topics: []listoffsets.RequestTopic{{
			Topic:      c.topic,
			Partitions: []listoffsets.RequestPartition{{Partition: partition, CurrentLeaderEpoch: -1, Timestamp: which}},
		}},
	})
	if err != nil {
		return 0, err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return 0, errNoAnswer
	}
	found := response.Topics[0].Partitions[0]
	return found.Offset, kafkaError(found.ErrorCode)
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// backoff spaces out retries. The zero value is ready.
type backoff struct{ pause time.Duration }

// wait sleeps twice as long as the last time, up to a second. It reports false if ctx ended first.
func (b *backoff) wait(ctx context.Context) bool {
	b.pause = min(max(2*b.pause, 25*time.Millisecond), time.Second)
	return sleep(ctx, b.pause)
}
