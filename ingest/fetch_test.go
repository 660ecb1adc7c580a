package ingest

import (
	"bytes"
	"net"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/compress"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestAllPartitionsAreReadInOrder(t *testing.T) {
	k := NewTopic(t, 3)
	k.Send(0, Rows(0, 100)...)
	s := newServer(t, plainTable).start(sourceOf(k))
	k.Send(2, Rows(100, 300)...)
	k.Send(0, Rows(300, 310)...)
	if got := s.awaitOffsets(110, 0, 200); got.Lag != 0 {
		t.Errorf("lag %d, want 0", got.Lag)
	}
	s.wantCounts(counters{Rows: 310, Records: 310})
	ofTwo := func(x int64) bool { return 100 <= x && x < 300 }
	Same(t, slices.DeleteFunc(s.held(), ofTwo), append(Span(0, 100), Span(300, 310)...))
	Same(t, slices.DeleteFunc(s.held(), func(x int64) bool { return !ofTwo(x) }), Span(100, 300))
}

func TestOnlyListedPartitionsAreRead(t *testing.T) {
	k := NewTopic(t, 3)
	for partition := range int32(3) {
		k.Send(partition, Row(int64(partition)))
	}
	source := sourceOf(k)
	source.Partitions = []int32{2, 0, 3}
	s := newServer(t, plainTable).start(source)
	s.awaitState(retrying, "partition 3")
	k.Grow(4)
	k.Send(3, Row(3))
	s.awaitOffsets(1, 1, 1)
	Same(t, sorted(s.held()), []int64{0, 2, 3})
}

func TestEveryCodecIsRead(t *testing.T) {
	k := NewTopic(t, 1)
	codecs := []kgo.CompressionCodec{kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression()}
	for i, codec := range codecs {
		k.Client = k.Connect(kgo.ProducerBatchCompression(codec))
		k.Send(0, Rows(int64(i)*500, int64(i+1)*500)...)
	}
	used := map[uint8]bool{}
	for _, r := range k.Receive(2000) {
		used[r.Attrs.CompressionType()] = true
	}
	if !used[1] || !used[2] || !used[3] || !used[4] {
		t.Fatalf("the log holds codecs %v, want all four", used)
	}
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(2000)
	s.wantRows(Span(0, 2000)...)
}

func TestOnlyCommittedRecordsGoIn(t *testing.T) {
	k := NewTopic(t, 1)
	a, b := k.Transactor("a"), k.Transactor("b")
	a.Open(Row(-1), Row(-2))
	b.Open(Row(0))
	k.Send(0, Row(1))
	a.Send(0, Row(-3))
	a.End(kgo.TryAbort)
	a.Open(Row(2))
	b.End(kgo.TryCommit)
	b.Open(Row(-4)).End(kgo.TryAbort)
	a.End(kgo.TryCommit)
	a.Open(Row(-5)).End(kgo.TryAbort)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(13) // eight records and five markers
	s.wantRows(0, 1, 2)
	s.wantCounts(counters{Rows: 3, Records: 3})
}

func TestAnOpenTransactionHoldsBackWhatFollows(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(0))
	a := k.Transactor("a").Open(Row(1))
	k.Send(0, Row(2))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.await("a lag of 2", func(got status) bool { return got.Rows == 1 && got.Lag == 2 })
	s.wantRows(0)
	a.End(kgo.TryCommit)
	s.awaitOffsets(4)
	s.wantRows(0, 1, 2)
}

func TestARestartInsideAnAbortedTransactionTakesNoneOfIt(t *testing.T) {
	k := NewTopic(t, 1)
	a := k.Transactor("a").Open(Row(-1))
	k.Send(0, Rows(0, 6)...)
	a.Send(0, Row(-2))
	a.End(kgo.TryAbort)
	s := newServer(t, queueTable).start(sourceOf(k))
	s.await("a full queue", func(got status) bool { return got.Rows == 4 })
	s.stop()
	Same(t, s.take(4), Span(0, 4))
	s.start(sourceOf(k)).awaitOffsets(9)
	s.wantRows(4, 5)
}

func TestCompactedBatchesArePassed(t *testing.T) {
	log := [][]byte{Batch(0, 3, 1), Batch(4, 5), Batch(6, 7), Batch(20, 24, 21, 22), Batch(25, 27)}
	lasts := []int64{3, 5, 7, 24, 27}
	for _, perFetch := range []int{1, 2, 5} {
		t.Run(strconv.Itoa(perFetch), func(t *testing.T) {
			k := NewTopic(t, 1)
			k.Send(0, Rows(0, 28)...)
			k.Fake.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
				k.Fake.KeepControl()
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
				response.Topics = []kmsg.FetchResponseTopic{{Topic: k.Name, Partitions: []kmsg.FetchResponseTopicPartition{{HighWatermark: 28, RecordBatches: data}}}}
				return response, nil, true
			})
			s := newServer(t, plainTable).start(sourceOf(k))
			s.awaitOffsets(28)
			s.wantRows(1, 21, 22)
			s.wantCounts(counters{Rows: 3, Records: 3})
		})
	}
}

func TestCompactionOfTheLastRecordReadIsNoAlarm(t *testing.T) {
	k := NewTopic(t, 0)
	k.Create(1, "cleanup.policy", "compact")
	k.Send(0, Record("a", `{"x": 0}`))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(1)
	s.stop()
	k.Send(0, Record("a", `{"x": 1}`))
	k.Send(0, Record("b", `{"x": 2}`))
	k.Fake.Compact()
	if first := k.Receive(1)[0].Offset; first != 1 {
		t.Fatalf("the log starts with offset %d, want 1", first)
	}
	s.start(sourceOf(k)).awaitOffsets(3)
	s.wantRows(0, 1, 2)
}

func TestAMissingTopicIsAwaitedAndNeverCreated(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		k := NewTopic(t, 0, kfake.AllowAutoTopicCreation())
		source := sourceOf(k)
		if grouped {
			source = groupOf(k)
		}
		source.Start = startLatest
		s := newServer(t, plainTable).start(source)
		s.awaitState(retrying, k.Name+`": [3] Unknown Topic`)
		k.Create(1) // fails if it exists
		k.Send(0, Row(7))
		s.awaitOffsets(1)
		s.wantRows(7)
	}
}

func TestAMissingBrokerIsRetried(t *testing.T) {
	gate := &gate{Listener: Must(net.Listen("tcp", "127.0.0.1:0"))}
	k := NewTopic(t, 1, kfake.NumBrokers(1), kfake.ListenFn(func(string, string) (net.Listener, error) { return gate, nil }))
	k.Send(0, Row(0))
	gate.shut(true)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitState(retrying, k.Brokers[0])
	gate.shut(false)
	s.awaitOffsets(1)
	gate.shut(true)
	s.awaitState(retrying, "partition 0")
	gate.shut(false)
	k.Client = k.Connect()
	k.Send(0, Row(1))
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
	k := NewTopic(t, 1)
	s := newServer(t, plainTable).start(sourceOf(k))
	for x := range int64(3) {
		k.Send(0, Row(x))
		s.awaitOffsets(x + 1)
		Check(k.Fake.MoveTopicPartition(k.Name, 0, (k.Fake.LeaderFor(k.Name, 0)+1)%3))
	}
	s.wantRows(0, 1, 2)
}

func TestCloseAbandonsARequestThatIsNeverAnswered(t *testing.T) {
	k := NewTopic(t, 1)
	asked := make(chan bool, 1)
	k.Fake.ControlKey(int16(kmsg.Fetch), func(kmsg.Request) (kmsg.Response, error, bool) {
		asked <- true
		return nil, nil, true
	})
	s := newServer(t, plainTable)
	began := time.Now()
	s.start(sourceOf(k))
	<-asked
	s.stop()
	if time.Since(began) >= 30*time.Second { // a request's timeout
		t.Error("the request was left to time out")
	}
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

func TestABatchThatExpandsTooFarIsRejected(t *testing.T) {
	k := NewTopic(t, 1)
	letters := k.Sibling("-dead")
	letters.Create(1)
	k.Send(0, Row(0))
	k.Fake.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.Fake.DropControl()
		produced := &request.(*kmsg.ProduceRequest).Topics[0].Partitions[0]
		var b kmsg.RecordBatch
		Check(b.ReadFrom(produced.Records))
		mebibyte := Squeezed(compress.Zstd, make([]byte, 1<<20))
		b.Attributes, b.Records = int16(compress.Zstd), bytes.Repeat(mebibyte, 1024)
		b.NumRecords, b.LastOffsetDelta = 3, 2 // a producer that is given three may split them
		produced.Records = Sealed(b)
		return nil, nil, false
	})
	s := newServer(t, plainTable)
	s.options.MaxBody = 1 << 10
	other := *k // its sequence numbers will be wrong afterwards
	other.Client = k.Connect()
	other.Send(0, Row(1))
	k.Send(0, Row(4))
	source := sourceOf(k)
	source.DeadLetterTopic = letters.Name
	if got := s.start(source).awaitOffsets(5); !strings.Contains(got.LastError, "3 records up to offset 3 are rejected: the batch needs more than") {
		t.Errorf("the last error is %q", got.LastError)
	}
	s.wantRows(0, 4)
	s.wantCounts(counters{Rows: 2, Records: 2, Rejected: 3})
	if letter := letters.Receive(1)[0]; Header(letter, "replayring-code") != "too_large" || Header(letter, "replayring-offset") != "3" {
		t.Errorf("the dead letter has the headers %q", letter.Headers)
	}
}
