package ingest

import (
	"net"
	"net/http/httptest"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func TestAllPartitionsAreReadInOrder(t *testing.T) {
	k := newTopic(t, 3)
	k.send(0, rows(0, 100)...)
	s := newServer(t, plainTable).start(k.source())
	k.send(2, rows(100, 300)...)
	k.send(0, rows(300, 310)...)
	if got := s.awaitOffsets(110, 0, 200); got.Lag != 0 {
		t.Errorf("lag %d, want 0", got.Lag)
	}
	s.wantCounts(counters{Rows: 310, Records: 310})
	ofTwo := func(x int64) bool { return 100 <= x && x < 300 }
	same(t, slices.DeleteFunc(s.held(), ofTwo), append(span(0, 100), span(300, 310)...))
	same(t, slices.DeleteFunc(s.held(), func(x int64) bool { return !ofTwo(x) }), span(100, 300))
}

func TestOnlyListedPartitionsAreRead(t *testing.T) {
	k := newTopic(t, 3)
	for partition := range int32(3) {
		k.send(partition, row(int64(partition)))
	}
	source := k.source()
	source.Partitions = []int32{2, 0, 3}
	s := newServer(t, plainTable).start(source)
	s.awaitState(retrying, "partition 3")
	k.grow(4)
	k.send(3, row(3))
	s.awaitOffsets(1, 1, 1)
	same(t, sorted(s.held()), []int64{0, 2, 3})
}

func TestEveryCodecIsRead(t *testing.T) {
	k := newTopic(t, 1)
	codecs := []kgo.CompressionCodec{kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression()}
	for i, codec := range codecs {
		k.client = k.connect(kgo.ProducerBatchCompression(codec))
		k.send(0, rows(int64(i)*500, int64(i+1)*500)...)
	}
	used := map[uint8]bool{}
	for _, r := range k.receive(2000) {
		used[r.Attrs.CompressionType()] = true
	}
	if !used[1] || !used[2] || !used[3] || !used[4] {
		t.Fatalf("the log holds codecs %v, want all four", used)
	}
	s := newServer(t, plainTable).start(k.source())
	s.awaitOffsets(2000)
	s.wantRows(span(0, 2000)...)
}

// transactor is a transactional producer to partition 0.
type transactor struct{ *topic }

func (k *topic) transactor(id string) transactor {
	own := *k
	own.client = k.connect(kgo.TransactionalID(k.name+id), kgo.TransactionTimeout(patience))
	return transactor{&own}
}

func (x transactor) open(records ...*kgo.Record) transactor {
	check(x.client.BeginTransaction())
	x.send(0, records...)
	return x
}

func (x transactor) end(commit kgo.TransactionEndTry) {
	check(x.client.EndTransaction(x.t.Context(), commit))
}

func TestOnlyCommittedRecordsGoIn(t *testing.T) {
	k := newTopic(t, 1)
	a, b := k.transactor("a"), k.transactor("b")
	a.open(row(-1), row(-2))
	b.open(row(0))
	k.send(0, row(1))
	a.send(0, row(-3))
	a.end(kgo.TryAbort)
	a.open(row(2))
	b.end(kgo.TryCommit)
	b.open(row(-4)).end(kgo.TryAbort)
	a.end(kgo.TryCommit)
	a.open(row(-5)).end(kgo.TryAbort)
	s := newServer(t, plainTable).start(k.source())
	s.awaitOffsets(13) // eight records and five markers
	s.wantRows(0, 1, 2)
	s.wantCounts(counters{Rows: 3, Records: 3})
}

func TestAnOpenTransactionHoldsBackWhatFollows(t *testing.T) {
	k := newTopic(t, 1)
	k.send(0, row(0))
	a := k.transactor("a").open(row(1))
	k.send(0, row(2))
	s := newServer(t, plainTable).start(k.source())
	s.await("a lag of 2", func(got status) bool { return got.Rows == 1 && got.Lag == 2 })
	s.wantRows(0)
	a.end(kgo.TryCommit)
	s.awaitOffsets(4)
	s.wantRows(0, 1, 2)
}

func TestARestartInsideAnAbortedTransactionTakesNoneOfIt(t *testing.T) {
	k := newTopic(t, 1)
	a := k.transactor("a").open(row(-1))
	k.send(0, rows(0, 6)...)
	a.send(0, row(-2))
	a.end(kgo.TryAbort)
	s := newServer(t, queueTable).start(k.source())
	s.await("a full queue", func(got status) bool { return got.Rows == 4 })
	s.stop()
	same(t, s.take(4), span(0, 4))
	s.start(k.source()).awaitOffsets(9)
	s.wantRows(4, 5)
}

// batch encodes a record batch that spans first to last, with a row x at each offset x that is kept.
func batch(first, last int64, kept ...int64) []byte {
	var records []kmsg.Record
	for _, offset := range kept {
		records = append(records, kmsg.Record{OffsetDelta: int32(offset - first), Value: row(offset).Value})
	}
	return sealed(kmsg.RecordBatch{FirstOffset: first, LastOffsetDelta: int32(last - first), NumRecords: int32(len(kept)), Records: packed(records...)})
}

func TestCompactedBatchesArePassed(t *testing.T) {
	log := [][]byte{batch(0, 3, 1), batch(4, 5), batch(6, 7), batch(20, 24, 21, 22), batch(25, 27)}
	lasts := []int64{3, 5, 7, 24, 27}
	for _, perFetch := range []int{1, 2, 5} {
		t.Run(strconv.Itoa(perFetch), func(t *testing.T) {
			k := newTopic(t, 1)
			k.send(0, rows(0, 28)...)
			k.fake.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
				k.fake.KeepControl()
				from, _ := slices.BinarySearch(lasts, request.(*kmsg.FetchRequest).Topics[0].Partitions[0].FetchOffset)
				if from == len(log) {
					return nil, nil, false
				}
				to := min(from+perFetch, len(log))
				data := slices.Concat(log[from:to]...)
				if to < len(log) { // a broker cuts its reply off at the size limit
					data = append(data, log[to][:40]...)
				}
				response := request.ResponseKind().(*kmsg.FetchResponse)
				response.Topics = []kmsg.FetchResponseTopic{{Topic: k.name, Partitions: []kmsg.FetchResponseTopicPartition{{HighWatermark: 28, RecordBatches: data}}}}
				return response, nil, true
			})
			s := newServer(t, plainTable).start(k.source())
			s.awaitOffsets(28)
			s.wantRows(1, 21, 22)
			s.wantCounts(counters{Rows: 3, Records: 3})
		})
	}
}

func TestCompactionOfTheLastRecordReadIsNoAlarm(t *testing.T) {
	k := newTopic(t, 0)
	k.create(1, "cleanup.policy", "compact")
	k.send(0, record("a", `{"x": 0}`))
	s := newServer(t, plainTable).start(k.source())
	s.awaitOffsets(1)
	s.stop()
	k.send(0, record("a", `{"x": 1}`))
	k.send(0, record("b", `{"x": 2}`))
	k.fake.Compact()
	if first := k.receive(1)[0].Offset; first != 1 {
		t.Fatalf("the log starts with offset %d, want 1", first)
	}
	s.start(k.source()).awaitOffsets(3)
	s.wantRows(0, 1, 2)
}

func TestTimesCountInAFingerprintUnlessTheBrokerSetsThem(t *testing.T) {
	for attributes, wantSame := range map[protocol.Attributes]bool{0: false, logAppendTime: true} {
		h := resultOf(roomy, sealed(kmsg.RecordBatch{
			Attributes: int16(attributes), LastOffsetDelta: 1, NumRecords: 2, Records: packed(kmsg.Record{}, kmsg.Record{OffsetDelta: 1, TimestampDelta: 1}),
		}))
		if got := h.messages[0].fingerprint().Sum == h.messages[1].fingerprint().Sum; got != wantSame {
			t.Errorf("attributes %d: same sums %v, want %v", attributes, got, wantSame)
		}
	}
}

func TestAMissingTopicIsAwaitedAndNeverCreated(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		k := newTopic(t, 0, kfake.AllowAutoTopicCreation())
		source := k.source()
		if grouped {
			source = k.group()
		}
		source.Start = startLatest
		s := newServer(t, plainTable).start(source)
		s.awaitState(retrying, k.name+`": [3] Unknown Topic`)
		k.create(1) // fails if it exists
		k.send(0, row(7))
		s.awaitOffsets(1)
		s.wantRows(7)
	}
}

func TestAMissingBrokerIsRetried(t *testing.T) {
	gate := &gate{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	k := newTopic(t, 1, kfake.NumBrokers(1), kfake.ListenFn(func(string, string) (net.Listener, error) { return gate, nil }))
	k.send(0, row(0))
	gate.shut(true)
	s := newServer(t, plainTable).start(k.source())
	s.awaitState(retrying, k.brokers[0])
	gate.shut(false)
	s.awaitOffsets(1)
	gate.shut(true)
	s.awaitState(retrying, "partition 0")
	gate.shut(false)
	k.client = k.connect()
	k.send(0, row(1))
	s.awaitOffsets(2)
	s.wantRows(0, 1)
}

func TestAWebServerIsNotTakenForABroker(t *testing.T) {
	web := httptest.NewServer(nil)
	defer web.Close()
	s := newServer(t, plainTable).start(Source{Brokers: []string{web.Listener.Addr().String()}, Topic: "rows", Table: "replay"})
	s.awaitState(retrying, `is not a Kafka broker: it answered "HTTP/1.1`)
}

func TestAMovedLeaderIsFollowed(t *testing.T) {
	k := newTopic(t, 1)
	s := newServer(t, plainTable).start(k.source())
	for x := range int64(3) {
		k.send(0, row(x))
		s.awaitOffsets(x + 1)
		check(k.fake.MoveTopicPartition(k.name, 0, (k.fake.LeaderFor(k.name, 0)+1)%3))
	}
	s.wantRows(0, 1, 2)
}

func TestCloseAbandonsARequestThatIsNeverAnswered(t *testing.T) {
	k := newTopic(t, 1)
	asked := make(chan bool, 1)
	k.fake.ControlKey(int16(kmsg.Fetch), func(kmsg.Request) (kmsg.Response, error, bool) {
		asked <- true
		return nil, nil, true
	})
	s := newServer(t, plainTable)
	began := time.Now()
	s.start(k.source())
	<-asked
	s.stop()
	if time.Since(began) >= requestTimeout {
		t.Error("the request was left to time out")
	}
}
