package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	metadataTTL = time.Second
	// askNextAfter is how long one broker may take over a question that any can answer, before another is asked too.
	askNextAfter = 2 * time.Second
)

// recently returns the oldest time from which metadata is still good, for a caller with no reason to doubt it.
func recently() time.Time { return time.Now().Add(-metadataTTL) }

// cluster is the outcome of one Metadata request. It never changes.
type cluster struct {
	askedAt time.Time
	err     error
	epochs  bool // the leaders' epochs can be relied on, as they can from Kafka 2.4
	topics  []kmsg.MetadataResponseTopic
	// These are kept from the last request that succeeded.
	brokers map[int32]string // addresses, by node id
	from    string           // the address that answered
}

// leader is the broker that takes a partition's requests. It refuses them once its epoch is over.
type leader struct {
	address   string
	partition int32
	epoch     int32   // noEpoch before Kafka 2.4
	topicID   topicID // zero before Kafka 2.8
}

// PartitionCount may answer from metadata that is a second old. It never creates the topic.
func (c *Client) PartitionCount(ctx context.Context, topic string) (int32, error) {
	found, err := c.describe(ctx, recently()).topic(topic)
	if errors.Is(err, kafka.UnknownTopicOrPartition) {
		err = notRoutine{err}
	}
	return int32(len(found.Partitions)), err
}

// FreshPartitionCount asks a broker how many partitions the topic that is read has now.
func (c *Client) FreshPartitionCount(ctx context.Context) (int32, error) {
	topic, err := c.describe(ctx, time.Now()).topic(c.topic)
	return int32(len(topic.Partitions)), err
}

// leader finds the partition's leader in metadata that was asked for no earlier than since.
func (c *Client) leader(ctx context.Context, topic string, partition int32, since time.Time) (*leader, error) {
	return c.describe(ctx, since).leader(topic, partition)
}

func (k *cluster) topic(name string) (kmsg.MetadataResponseTopic, error) {
	if k.err != nil {
		return kmsg.MetadataResponseTopic{}, k.err
	}
	code := int16(kafka.UnknownTopicOrPartition)
	for _, t := range k.topics {
		switch {
		case t.Topic == nil || *t.Topic != name:
		case t.ErrorCode != 0:
			code = t.ErrorCode
		case len(t.Partitions) > 0:
			return t, nil
		}
	}
	return kmsg.MetadataResponseTopic{}, fmt.Errorf("topic %q: %w", name, kafkaError(code))
}

func (k *cluster) leader(topic string, partition int32) (*leader, error) {
	t, err := k.topic(topic)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(t.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Partition == partition })
	if i < 0 {
		return nil, kafka.UnknownTopicOrPartition
	}
	p := t.Partitions[i]
	address, live := k.brokers[p.Leader]
	if !live { // with a live leader, an error is only about a follower
		return nil, kafkaError(p.ErrorCode, int16(kafka.LeaderNotAvailable))
	}
	if !k.epochs {
		p.LeaderEpoch = noEpoch
	}
	return &leader{address: address, partition: partition, epoch: p.LeaderEpoch, topicID: t.TopicID}, nil
}

// describe returns metadata that was asked for no earlier than since. Callers that wait together share a request.
func (c *Client) describe(ctx context.Context, since time.Time) *cluster {
	if last := c.cluster.Load(); !last.askedAt.Before(since) {
		return last
	}
	select {
	case c.describing <- struct{}{}:
		defer func() { <-c.describing }()
	case <-ctx.Done():
		return &cluster{err: ctx.Err()}
	}
	last := c.cluster.Load()
	if !last.askedAt.Before(since) {
		return last
	}
	// Metadata that is doubted while still new may be from a broker that has lost touch with its cluster.
	next := c.askForMetadata(ctx, last, last.askedAt.After(recently()))
	if ctx.Err() == nil {
		c.cluster.Store(next)
	}
	return next
}

func (c *Client) askForMetadata(ctx context.Context, last *cluster, elsewhere bool) *cluster {
	next := &cluster{askedAt: time.Now(), brokers: last.brokers, from: last.from}
	response, from, err := askAny[*kmsg.MetadataResponse](ctx, c.pool, c.addresses(last, elsewhere), func() request {
		r := &kmsg.MetadataRequest{Version: 12}
		for _, name := range c.topics {
			r.Topics = append(r.Topics, kmsg.MetadataRequestTopic{Topic: &name})
		}
		return r
	})
	if next.err = err; err != nil {
		if last.from == "" { // no broker has ever answered, so the settings may be wrong
			next.err = notRoutine{err}
		}
		return next
	}
	next.topics, next.epochs, next.brokers, next.from = response.Topics, response.Version >= 9, map[int32]string{}, from
	for _, b := range response.Brokers {
		next.brokers[b.NodeID] = hostPort(b.Host, b.Port)
	}
	return next
}

func hostPort(host string, port int32) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }

// addresses lists the cluster's brokers, starting with the one that answered last or, if elsewhere, the one after it.
// The configured addresses come last: after the first connection, they matter only if every broker has moved.
func (c *Client) addresses(k *cluster, elsewhere bool) []string {
	known := slices.Sorted(maps.Values(k.brokers))
	first, found := slices.BinarySearch(known, k.from)
	if found && elsewhere {
		first++
	}
	others := slices.DeleteFunc(slices.Clone(c.bootstrap), func(address string) bool { return slices.Contains(known, address) })
	return slices.Concat(known[first:], known[:first], others)
}

// askAny returns the first response that one of the brokers gives, and its address. It asks them in turn, going on
// to the next when one fails or is slow. If all fail, it returns the first error.
func askAny[Response kmsg.Response](ctx context.Context, p *pool, addresses []string, build func() request) (Response, string, error) {
	type answer struct {
		response Response
		address  string
		err      error
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan answer, len(addresses))
	var failed answer
	for pending := 0; len(addresses) > 0 || pending > 0; {
		if len(addresses) > 0 {
			address := addresses[0]
			addresses, pending = addresses[1:], pending+1
			asking.Go(func() {
				response, err := call[Response](ctx, p, address, build())
				answers <- answer{response, address, err}
			})
		}
		select {
		case a := <-answers:
			if a.err == nil {
				return a.response, a.address, nil
			}
			failed.err, pending = cmp.Or(failed.err, a.err), pending-1
		case <-time.After(askNextAfter):
		}
	}
	return failed.response, "", failed.err
}
