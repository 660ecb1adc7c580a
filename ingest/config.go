package ingest

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"regexp"
	"slices"
	"strconv"

	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/internal/schema"
)

// Source says which topic to read and where its records go.
type Source struct {
	Brokers []string `json:"brokers"` // HOST:PORT
	Topic   string   `json:"topic"`
	// Table takes each record as an append. Graph, in its place, takes it as a run's inputs.
	Table string `json:"table,omitempty"`
	Graph string `json:"graph,omitempty"`
	// Format is "json" (the default) or "safetensors". A record's content-type header overrides it.
	Format string `json:"format,omitempty"`
	// Ignore lists the keys of a record's value that are dropped, with all that is nested in them.
	Ignore []string `json:"ignore,omitempty"`
	// Partitions are the ones to read, or nil for all. Group, in its place, is a Kafka consumer group
	// that shares them among servers.
	Partitions []int32 `json:"partitions,omitempty"`
	Group      string  `json:"group,omitempty"`
	// Start is "earliest" (the default) or "latest". It applies where no offset is known.
	Start           string `json:"start,omitempty"`
	DeadLetterTopic string `json:"dead_letter_topic,omitempty"`
	// ClientID names the source in the brokers' logs and quotas. It is "replayring" by default.
	ClientID string `json:"client_id,omitempty"`
	TLS      *TLS   `json:"tls,omitempty"`
	SASL     *SASL  `json:"sasl,omitempty"`
}

type (
	// TLS encrypts the connections to the brokers. The zero value trusts the system's authorities.
	TLS = broker.TLS
	// SASL logs in to the brokers.
	SASL = broker.SASL
	// OAuth is the part of SASL that is for OAUTHBEARER.
	OAuth = broker.OAuth
)

const (
	formatJSON        = "json"
	formatSafetensors = "safetensors"
	startEarliest     = "earliest"
	startLatest       = "latest"
)

// maxName is the longest string that the protocol can carry.
const maxName = math.MaxInt16

var topicName = regexp.MustCompile(`^[A-Za-z0-9._-]{1,249}$`)

func (s Source) clientConfig() broker.Config {
	return broker.Config{Brokers: s.Brokers, Topic: s.Topic, DeadLetterTopic: s.DeadLetterTopic, ClientID: s.ClientID, TLS: s.TLS, SASL: s.SASL}
}

func (s Source) check(name string) error {
	const topicRule = "want 1 to 249 letters, digits, dots, _ or -"
	switch {
	case schema.CheckName("source", name) != nil:
		return fmt.Errorf("name %q: want 1 to 128 letters, digits, _ or -", name)
	case !topicName.MatchString(s.Topic):
		return fmt.Errorf("topic %q: %s", s.Topic, topicRule)
	case s.DeadLetterTopic != "" && !topicName.MatchString(s.DeadLetterTopic):
		return fmt.Errorf("dead_letter_topic %q: %s", s.DeadLetterTopic, topicRule)
	case s.DeadLetterTopic == s.Topic:
		return fmt.Errorf("dead_letter_topic %q is the topic being read, want another", s.Topic)
	case len(s.ClientID) > maxName:
		return fmt.Errorf("client_id has %d bytes, want at most %d", len(s.ClientID), maxName)
	case len(s.Group) > maxName:
		return fmt.Errorf("group has %d bytes, want at most %d", len(s.Group), maxName)
	case (s.Table == "") == (s.Graph == ""):
		return fmt.Errorf("table %q and graph %q: want exactly one of them", s.Table, s.Graph)
	case !slices.Contains([]string{"", formatJSON, formatSafetensors}, s.Format):
		return fmt.Errorf("format %q, want json or safetensors", s.Format)
	case !slices.Contains([]string{"", startEarliest, startLatest}, s.Start):
		return fmt.Errorf("start %q, want earliest or latest", s.Start)
	}
	return cmp.Or(s.checkBrokers(), s.checkPartitions())
}

func (s Source) checkBrokers() error {
	if len(s.Brokers) == 0 {
		return fmt.Errorf("no brokers, want a list of HOST:PORT")
	}
	for _, address := range s.Brokers {
		host, port, _ := net.SplitHostPort(address)
		if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 || host == "" {
			return fmt.Errorf("broker %q, want one HOST:PORT in each item", address)
		}
	}
	return nil
}

func (s Source) checkPartitions() error {
	switch {
	case s.Partitions == nil:
		return nil
	case s.Group != "":
		return fmt.Errorf("partitions and group %q: want at most one of them, since a group assigns the partitions", s.Group)
	case len(s.Partitions) == 0:
		return fmt.Errorf("partitions is empty: leave it out to read them all")
	}
	sorted := slices.Sorted(slices.Values(s.Partitions))
	if sorted[0] < 0 || len(slices.Compact(sorted)) < len(s.Partitions) {
		return fmt.Errorf("partitions %v, want distinct numbers from 0 up", s.Partitions)
	}
	return nil
}
