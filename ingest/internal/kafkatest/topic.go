package kafkatest

import (
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var (
	// RealBrokers are where NewTopic goes in place of a fake cluster. The tests against Apache Kafka set them.
	RealBrokers []string
	topics      atomic.Int32
)

// Topic is a new topic on the real broker or on a fake cluster of its own. Tests write to it with
// franz-go, which shares no code with the sources.
type Topic struct {
	T        testing.TB
	Name     string
	ID       [16]byte
	Brokers  []string
	Fake     *kfake.Cluster // nil on real brokers
	Client   *kgo.Client
	Replicas []int32 // the brokers that Create gives each partition, leader first; nil for any one
}

// NewTopic leaves the topic to be created if partitions is 0.
func NewTopic(t testing.TB, partitions int32, options ...kfake.Opt) *Topic {
	return NewTopicAt(t, RealBrokers, partitions, options...)
}

// NewTopicAt makes a fake cluster if brokers is nil.
func NewTopicAt(t testing.TB, brokers []string, partitions int32, options ...kfake.Opt) *Topic {
	k := &Topic{T: t, Name: fmt.Sprintf("rows-%d-%d", os.Getpid(), topics.Add(1)), Brokers: brokers}
	if k.Brokers == nil {
		options = append([]kfake.Opt{kfake.NumBrokers(3), kfake.GroupMinSessionTimeout(time.Millisecond)}, options...)
		k.Fake = Must(kfake.NewCluster(options...))
		t.Cleanup(k.Fake.Close)
		k.Brokers = k.Fake.ListenAddrs()
	}
	k.Client = k.Connect()
	if partitions > 0 {
		k.Create(partitions)
	}
	return k
}

// Sibling is another topic on the same brokers, yet to be created.
func (k *Topic) Sibling(suffix string) *Topic {
	other := *k
	other.Name += suffix
	other.Client = other.Connect()
	return &other
}

// Connect returns a new client that produces to the topic, and is closed after the test.
func (k *Topic) Connect(options ...kgo.Opt) *kgo.Client {
	client := Must(kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(k.Brokers...), kgo.DefaultProduceTopic(k.Name), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.MetadataMinAge(10 * time.Millisecond), kgo.UnknownTopicRetries(-1), kgo.ProducerLinger(0),
		kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.DisableClientMetrics(),
	}, options...)...))
	k.T.Cleanup(client.Close)
	return client
}

// GroupName names a Kafka group for this topic alone.
func (k *Topic) GroupName() string { return k.Name + "-group" }

// Create takes settings as names and values in turn.
func (k *Topic) Create(partitions int32, settings ...string) {
	topic := kmsg.CreateTopicsRequestTopic{Topic: k.Name, NumPartitions: partitions, ReplicationFactor: 1}
	if k.Replicas != nil {
		topic.NumPartitions, topic.ReplicationFactor = -1, -1
		for id := range partitions {
			topic.ReplicaAssignment = append(topic.ReplicaAssignment, kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: id, Replicas: k.Replicas})
		}
	}
	for i := 0; i < len(settings); i += 2 {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: settings[i], Value: &settings[i+1]})
	}
	request := kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{topic}, TimeoutMillis: 60_000}
	created := Must(request.RequestWith(k.T.Context(), k.Client)).Topics[0]
	Check(kerr.ErrorForCode(created.ErrorCode))
	k.ID = created.TopicID
	k.awaitMetadata(partitions)
}

// awaitMetadata waits for every broker to show the topic, since Kafka's controller confirms a change before that.
func (k *Topic) awaitMetadata(partitions int32) {
	request := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &k.Name}}}
	for _, broker := range Must(request.RequestWith(k.T.Context(), k.Client)).Brokers {
		var got kmsg.MetadataResponseTopic
		Eventually(k.T, "the topic's metadata", func() bool {
			got = Must(request.RequestWith(k.T.Context(), k.Client.Broker(int(broker.NodeID)))).Topics[0]
			return got.TopicID == k.ID && len(got.Partitions) == int(partitions)
		}, func() any { return got })
	}
}

// Recreate deletes the topic, and makes it again with one partition.
func (k *Topic) Recreate() {
	request := kmsg.DeleteTopicsRequest{
		TopicNames: []string{k.Name}, Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: &k.Name}}, TimeoutMillis: 60_000,
	}
	Check(kerr.ErrorForCode(Must(request.RequestWith(k.T.Context(), k.Client)).Topics[0].ErrorCode))
	k.Client = k.Connect()
	k.Create(1)
}

// Grow adds partitions up to the count.
func (k *Topic) Grow(partitions int32) {
	request := kmsg.CreatePartitionsRequest{Topics: []kmsg.CreatePartitionsRequestTopic{{Topic: k.Name, Count: partitions}}, TimeoutMillis: 60_000}
	Check(kerr.ErrorForCode(Must(request.RequestWith(k.T.Context(), k.Client)).Topics[0].ErrorCode))
	k.awaitMetadata(partitions)
	k.Client = k.Connect()
}

// Expire deletes a partition's records before an offset, as retention does.
func (k *Topic) Expire(partition int32, before int64) {
	request := kmsg.DeleteRecordsRequest{TimeoutMillis: 60_000, Topics: []kmsg.DeleteRecordsRequestTopic{{
		Topic: k.Name, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition, Offset: before}},
	}}}
	Check(kerr.ErrorForCode(Must(request.RequestWith(k.T.Context(), k.Client)).Topics[0].Partitions[0].ErrorCode))
}

// Send returns once the partition has the records.
func (k *Topic) Send(partition int32, records ...*kgo.Record) {
	for _, record := range records {
		record.Partition = partition
	}
	Check(k.Client.ProduceSync(k.T.Context(), records...).FirstErr())
}

// Committed returns the group's offset for partition 0, or -1.
func (k *Topic) Committed() int64 {
	request := kmsg.OffsetFetchRequest{Group: k.GroupName(), Topics: []kmsg.OffsetFetchRequestTopic{{Topic: k.Name, Partitions: []int32{0}}}}
	response := Must(request.RequestWith(k.T.Context(), k.Client))
	if len(response.Topics) == 0 {
		return -1
	}
	return response.Topics[0].Partitions[0].Offset
}

// Receive reads n records from the topic's start.
func (k *Topic) Receive(n int) (records []*kgo.Record) {
	consumer := k.Connect(kgo.ConsumeTopics(k.Name))
	for ctx := Patient(k.T); len(records) < n; {
		fetches := consumer.PollFetches(ctx)
		Check(fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// Stall makes the fake brokers refuse fetches of partition 0.
func (k *Topic) Stall() (resume func()) {
	return k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Partitions: []int32{0}, Err: kerr.KafkaStorageError, Count: -1}).Remove
}

// Transactor is a transactional producer to partition 0.
type Transactor struct{ *Topic }

// Transactor returns a new producer whose transactional id ends with id.
func (k *Topic) Transactor(id string) Transactor {
	own := *k
	own.Client = k.Connect(kgo.TransactionalID(k.Name+id), kgo.TransactionTimeout(Patience))
	return Transactor{&own}
}

// Open begins a transaction, and sends the records in it.
func (x Transactor) Open(records ...*kgo.Record) Transactor {
	Check(x.Client.BeginTransaction())
	x.Send(0, records...)
	return x
}

// End commits or aborts the open transaction.
func (x Transactor) End(commit kgo.TransactionEndTry) {
	Check(x.Client.EndTransaction(x.T.Context(), commit))
}
