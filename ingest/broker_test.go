package ingest

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	realBrokers []string // set by the tests against Apache Kafka
	topics      atomic.Int32
)

// topic is a new topic on the real broker or on a fake cluster of its own. Tests write to it with
// franz-go, which shares no code with the sources.
type topic struct {
	t        testing.TB
	name     string
	id       [16]byte
	brokers  []string
	fake     *kfake.Cluster
	client   *kgo.Client
	replicas []int32 // the brokers that create gives each partition, leader first; nil for any one
}

// newTopic leaves the topic to be created if partitions is 0.
func newTopic(t testing.TB, partitions int32, options ...kfake.Opt) *topic {
	return newTopicAt(t, realBrokers, partitions, options...)
}

// newTopicAt makes a fake cluster if brokers is nil.
func newTopicAt(t testing.TB, brokers []string, partitions int32, options ...kfake.Opt) *topic {
	k := &topic{t: t, name: fmt.Sprintf("rows-%d-%d", os.Getpid(), topics.Add(1)), brokers: brokers}
	if k.brokers == nil {
		options = append([]kfake.Opt{kfake.NumBrokers(3), kfake.GroupMinSessionTimeout(time.Millisecond)}, options...)
		k.fake = must(kfake.NewCluster(options...))
		t.Cleanup(k.fake.Close)
		k.brokers = k.fake.ListenAddrs()
	}
	k.client = k.connect()
	if partitions > 0 {
		k.create(partitions)
	}
	return k
}

// sibling is another topic on the same brokers, yet to be created.
func (k *topic) sibling(suffix string) *topic {
	other := *k
	other.name += suffix
	other.client = other.connect()
	return &other
}

func (k *topic) connect(options ...kgo.Opt) *kgo.Client {
	client := must(kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(k.brokers...), kgo.DefaultProduceTopic(k.name), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.MetadataMinAge(10 * time.Millisecond), kgo.UnknownTopicRetries(-1), kgo.ProducerLinger(0),
		kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.DisableClientMetrics(),
	}, options...)...))
	k.t.Cleanup(client.Close)
	return client
}

func (k *topic) source() Source { return Source{Brokers: k.brokers, Topic: k.name, Table: "replay"} }

func (k *topic) group() Source {
	source := k.source()
	source.Group = k.name + "-group"
	return source
}

// create takes settings as names and values in turn.
func (k *topic) create(partitions int32, settings ...string) {
	topic := kmsg.CreateTopicsRequestTopic{Topic: k.name, NumPartitions: partitions, ReplicationFactor: 1}
	if k.replicas != nil {
		topic.NumPartitions, topic.ReplicationFactor = -1, -1
		for id := range partitions {
			topic.ReplicaAssignment = append(topic.ReplicaAssignment, kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: id, Replicas: k.replicas})
		}
	}
	for i := 0; i < len(settings); i += 2 {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: settings[i], Value: &settings[i+1]})
	}
	request := kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{topic}, TimeoutMillis: 60_000}
	created := must(request.RequestWith(k.t.Context(), k.client)).Topics[0]
	check(kerr.ErrorForCode(created.ErrorCode))
	k.id = created.TopicID
	k.awaitMetadata(partitions)
}

// awaitMetadata waits for every broker to show the topic, since Kafka's controller confirms a change before that.
func (k *topic) awaitMetadata(partitions int32) {
	request := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &k.name}}}
	for _, broker := range must(request.RequestWith(k.t.Context(), k.client)).Brokers {
		var got kmsg.MetadataResponseTopic
		eventually(k.t, "the topic's metadata", func() bool {
			got = must(request.RequestWith(k.t.Context(), k.client.Broker(int(broker.NodeID)))).Topics[0]
			return got.TopicID == k.id && len(got.Partitions) == int(partitions)
		}, func() any { return got })
	}
}

func (k *topic) recreate() {
	request := kmsg.DeleteTopicsRequest{
		TopicNames: []string{k.name}, Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: &k.name}}, TimeoutMillis: 60_000,
	}
	check(kerr.ErrorForCode(must(request.RequestWith(k.t.Context(), k.client)).Topics[0].ErrorCode))
	k.client = k.connect()
	k.create(1)
}

func (k *topic) grow(partitions int32) {
	request := kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: k.name, Count: partitions}}, TimeoutMillis: 60_000}
	check(kerr.ErrorForCode(must(request.RequestWith(k.t.Context(), k.client)).Topics[0].ErrorCode))
	k.awaitMetadata(partitions)
	k.client = k.connect()
}

// expire deletes a partition's records before an offset, as retention does.
func (k *topic) expire(partition int32, before int64) {
	request := kmsg.DeleteRecordsRequest{TimeoutMillis: 60_000, Topics: []kmsg.DeleteRecordsRequestTopic{{
		Topic: k.name, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition, Offset: before}},
	}}}
	check(kerr.ErrorForCode(must(request.RequestWith(k.t.Context(), k.client)).Topics[0].Partitions[0].ErrorCode))
}

func (k *topic) send(partition int32, records ...*kgo.Record) {
	for _, record := range records {
		record.Partition = partition
	}
	check(k.client.ProduceSync(k.t.Context(), records...).FirstErr())
}

// committed returns the group's offset for partition 0, or -1.
func (k *topic) committed() int64 {
	request := kmsg.OffsetFetchRequest{Group: k.group().Group, Topics: []kmsg.OffsetFetchRequestTopic{{Topic: k.name, Partitions: []int32{0}}}}
	response := must(request.RequestWith(k.t.Context(), k.client))
	if len(response.Topics) == 0 {
		return -1
	}
	return response.Topics[0].Partitions[0].Offset
}

// receive reads n records from the topic's start.
func (k *topic) receive(n int) (records []*kgo.Record) {
	consumer := k.connect(kgo.ConsumeTopics(k.name))
	for ctx := patient(k.t); len(records) < n; {
		fetches := consumer.PollFetches(ctx)
		check(fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// record takes headers as names and values in turn.
func record(key, value string, headers ...string) *kgo.Record {
	r := &kgo.Record{Value: []byte(value)}
	if key != "" {
		r.Key = []byte(key)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Headers = append(r.Headers, kgo.RecordHeader{Key: headers[i], Value: []byte(headers[i+1])})
	}
	return r
}

func row(x int64, headers ...string) *kgo.Record {
	return record("", fmt.Sprintf(`{"x": %d}`, x), headers...)
}

func sequenced(x int64, writer string, seq int) *kgo.Record {
	return row(x, "writer", writer, "seq", strconv.Itoa(seq))
}

// rows returns a record for each x from first to before end.
func rows(first, end int64) (records []*kgo.Record) {
	for _, x := range span(first, end) {
		records = append(records, row(x))
	}
	return records
}

func span(first, end int64) (xs []int64) {
	for x := first; x < end; x++ {
		xs = append(xs, x)
	}
	return xs
}

func header(r *kgo.Record, name string) string {
	for _, h := range r.Headers {
		if h.Key == name {
			return string(h.Value)
		}
	}
	return ""
}

// gate is a broker's listener. While shut, it drops every connection.
type gate struct {
	net.Listener
	mu     sync.Mutex
	closed bool
	conns  []net.Conn
}

func (g *gate) Accept() (net.Conn, error) {
	conn, err := g.Listener.Accept()
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil {
		if g.conns = append(g.conns, conn); g.closed {
			conn.Close()
		}
	}
	return conn, err
}

func (g *gate) shut(closed bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = closed
	for _, conn := range g.conns {
		conn.Close()
	}
	g.conns = nil
}

// stall makes the fake brokers refuse fetches of partition 0.
func (k *topic) stall() (resume func()) {
	return k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Partitions: []int32{0}, Err: kerr.KafkaStorageError, Count: -1}).Remove
}
