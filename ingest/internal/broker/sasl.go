package broker

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/saslauthenticate"
	"github.com/segmentio/kafka-go/protocol/saslhandshake"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// SASL logs in to the brokers.
type SASL struct {
	Mechanism string `json:"mechanism"` // PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER, in either case
	Username  string `json:"username,omitempty"`
	Password  string `json:"password,omitempty"`
	OAuth
	// Insecure allows a password, a token or a client secret to go unencrypted to a host other than this one.
	Insecure bool `json:"insecure,omitempty"`
}

// login is how each new connection authenticates.
type login struct {
	// credentials returns the mechanism to use now, and the secret that it holds.
	credentials func(context.Context) (_ sasl.Mechanism, secret string, _ error)
	// loopbackOnly says that the secret would be readable on the wire.
	loopbackOnly bool
}

func (s *SASL) login(encrypted bool) (*login, error) {
	var mechanism sasl.Mechanism
	var err error
	l := &login{credentials: func(context.Context) (sasl.Mechanism, string, error) { return mechanism, s.Password, nil }}
	exposed := !encrypted && !s.Insecure
	switch strings.ToUpper(s.Mechanism) {
	case "PLAIN":
		mechanism, l.loopbackOnly = plain.Mechanism{Username: s.Username, Password: s.Password}, exposed
	case "SCRAM-SHA-256":
		mechanism, err = scram.Mechanism(scram.SHA256, s.Username, s.Password)
	case "SCRAM-SHA-512":
		mechanism, err = scram.Mechanism(scram.SHA512, s.Username, s.Password)
	case "OAUTHBEARER":
		if s.Username != "" || s.Password != "" {
			return nil, errors.New("sasl: OAUTHBEARER takes no username or password; want token, token_file or token_url")
		}
		l.credentials, err = s.bearerCredentials(s.Insecure)
		l.loopbackOnly = exposed
		return l, err
	default:
		return nil, fmt.Errorf("sasl.mechanism %q, want PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER", s.Mechanism)
	}
	switch {
	case s.Username == "" || s.Password == "":
		return nil, errors.New("sasl: want both a username and a password")
	case !s.isZero():
		return nil, fmt.Errorf("sasl: %s takes only a username and a password; the other keys are for OAUTHBEARER", s.Mechanism)
	case err != nil: // its text would quote the password
		return nil, errors.New("sasl: the username or the password holds a character that SCRAM forbids")
	}
	return l, nil
}

// allows returns an error if logging in at the address would expose the secret. l may be nil.
func (l *login) allows(address string) error {
	if host, _, _ := net.SplitHostPort(address); l != nil && l.loopbackOnly && !isLoopback(host) {
		return fmt.Errorf("sasl: with no tls, the password or token would cross the network to broker %s in clear text. "+
			"Add tls, or set sasl.insecure to true if that is meant", address)
	}
	return nil
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

// authenticate logs in on a new connection. If the broker limits the session (KIP-368), the pool replaces the
// connection before that, since a request that came later would make the broker hang up.
func (l *login) authenticate(ctx context.Context, c *conn) error {
	mechanism, secret, err := l.credentials(ctx)
	if err != nil {
		return err
	}
	if err := c.chooseMechanism(mechanism.Name()); err != nil {
		return err
	}
	session, message, err := mechanism.Start(ctx)
	for done := false; !done && err == nil; {
		if message, err = c.exchangeSASL(message, secret); err == nil {
			done, message, err = session.Next(ctx, message)
		}
	}
	if err != nil {
		return fmt.Errorf("logging in with %s: %w", mechanism.Name(), err)
	}
	return nil
}

func (c *conn) chooseMechanism(name string) error {
	response, err := c.exchange(&saslhandshake.Request{Mechanism: name}, new([]byte))
	if err != nil {
		return err
	}
	handshake := response.(*kmsg.SASLHandshakeResponse)
	if err = kafkaError(handshake.ErrorCode); errors.Is(err, kafka.UnsupportedSASLMechanism) {
		return fmt.Errorf("sasl.mechanism is %s, but the broker takes only %q", name, handshake.SupportedMechanisms)
	}
	return err
}

// exchangeSASL sends one message of a login, and returns the broker's. A refusal's text is given without the secret.
func (c *conn) exchangeSASL(message []byte, secret string) ([]byte, error) {
	if c.versions[protocol.SaslHandshake].MaxVersion == 0 {
		return c.exchangeBare(message)
	}
	sent := time.Now()
	response, err := c.exchange(&saslauthenticate.Request{AuthBytes: message}, new([]byte))
	if err != nil {
		return nil, err
	}
	reply := response.(*kmsg.SASLAuthenticateResponse)
	if reply.ErrorCode != 0 && reply.ErrorMessage != nil {
		return nil, fmt.Errorf("the broker refused: %.300q", strings.ReplaceAll(*reply.ErrorMessage, secret, "(secret)"))
	}
	if millis := min(reply.SessionLifetimeMillis, math.MaxInt32); millis > 0 {
		c.sessionEnd = sent.Add(time.Duration(millis) * time.Millisecond * 4 / 5)
	}
	return reply.SASLAuthBytes, kafkaError(reply.ErrorCode)
}

// exchangeBare is exchangeSASL before Kafka 1.0, where a message has only its size before it.
func (c *conn) exchangeBare(message []byte) ([]byte, error) {
	var size uint32
	if _, err := c.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(message))), message...)); err != nil {
		return nil, err
	}
	if err := binary.Read(c, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	reply := make([]byte, min(size, maxGreeting))
	_, err := io.ReadFull(c, reply)
	return reply, err
}
