//go:build realkafka

package ingest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// These tests are about the cluster. Those that kill a broker run alone, and the others in parallel after them.

func realAddresses(t *testing.T, variable string) []string {
	if os.Getenv(variable) == "" {
		t.Fatalf("%s is not set: run make test-kafka", variable)
	}
	return strings.Split(os.Getenv(variable), ",")
}

func parallelTopic(t *testing.T, partitions int32) *Topic {
	t.Parallel()
	return NewTopicAt(t, realAddresses(t, "KAFKA_BROKERS"), partitions)
}

// replicatedTopic has one partition, led by broker 1 and followed by broker 2. Both are in sync again after the test.
func replicatedTopic(t *testing.T, settings ...string) *Topic {
	k := NewTopicAt(t, realAddresses(t, "KAFKA_BROKERS"), 0)
	if len(k.Brokers) != 2 {
		t.Fatal("this test needs scripts/kafka run --brokers 2")
	}
	k.Replicas = []int32{1, 2}
	k.Create(1, settings...)
	client := k.Client
	t.Cleanup(func() {
		clusterDo(t, "restart", "1")
		clusterDo(t, "restart", "2")
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), Patience)
		defer cancel()
		for sleep(ctx, 100*time.Millisecond) {
			if metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(ctx, client); err == nil && inSync(metadata) {
				return
			}
		}
		t.Error("the brokers did not get back in sync")
	})
	return k
}

func inSync(metadata *kmsg.MetadataResponse) bool {
	return !slices.ContainsFunc(metadata.Topics, func(t kmsg.MetadataResponseTopic) bool {
		return slices.ContainsFunc(t.Partitions, func(p kmsg.MetadataResponseTopicPartition) bool { return p.Leader < 0 || len(p.ISR) < len(p.Replicas) })
	})
}

func clusterDo(t *testing.T, arguments ...string) {
	if output, err := exec.Command("../scripts/kafka", arguments...).CombinedOutput(); err != nil {
		t.Fatalf("scripts/kafka %v: %v\n%s", arguments, err, output)
	}
}

// calmServer warns of no routine error, however slow the machine is.
func calmServer(t *testing.T) *server {
	s := newServer(t, plainTable)
	s.options.timing = defaultTiming
	s.options.timing.grace = time.Hour
	return s
}

func (s *server) wantNoWarning() {
	s.t.Helper()
	if got := s.status().LastError; got != "" {
		s.t.Errorf("the last error is %q, want none", got)
	}
}

func TestRealKafkaTheOnlyListedBrokerDies(t *testing.T) {
	k := replicatedTopic(t)
	alone, grouped := sourceOf(k), groupOf(k)
	alone.Brokers, grouped.Brokers = k.Brokers[:1], k.Brokers[:1]
	k.Send(0, Rows(0, 10)...)
	a, b := calmServer(t).start(alone), calmServer(t).start(grouped)
	a.awaitOffsets(10)
	b.awaitOffsets(10)
	clusterDo(t, "kill", "1")
	k.Send(0, Rows(10, 20)...)
	for _, s := range []*server{a, b} {
		s.awaitOffsets(20)
		s.wantRows(Span(0, 20)...)
	}
	a.wantNoWarning()
	b.stop()
	if got := k.Committed(); got != 20 {
		t.Errorf("the group's offset is %d, want 20", got)
	}
}

func TestRealKafkaAnUncleanElectionSkipsNoNewRecord(t *testing.T) {
	k := replicatedTopic(t, "unclean.leader.election.enable", "true")
	k.Send(0, Rows(0, 10)...)
	clusterDo(t, "kill", "--clean", "2")
	k.Send(0, Rows(10, 20)...)
	running, stopped, r := calmServer(t).start(sourceOf(k)), calmServer(t).start(sourceOf(k)), newReader(t, sourceOf(k))
	running.awaitOffsets(20)
	stopped.awaitOffsets(20)
	stopped.stop()
	readTo(t, r, 20)
	clusterDo(t, "kill", "--clean", "1")
	clusterDo(t, "restart", "2")
	k.Client = k.Connect()
	k.Send(0, Rows(100, 115)...) // at offsets 10 to 24
	for _, s := range []*server{running, stopped.start(sourceOf(k))} {
		s.awaitOffsets(25)
		s.wantRows(append(Span(0, 20), Span(100, 115)...)...)
	}
	if got := readTo(t, r, 25); !strings.Contains(got, "Truncated:10} 10 11 ") {
		t.Errorf("got %s, want a gap and then offset 10", got)
	}
}

func TestRealKafkaAFetchQuotaOnlySlowsASource(t *testing.T) {
	k := parallelTopic(t, 2)
	source := sourceOf(k)
	source.ClientID = k.Name
	limitFetches(k, source.ClientID, 450_000)
	const each = 120 // 6 MB a partition, where the quota's window allows 4.5
	for x := range int64(2 * each) {
		k.Send(int32(x%2), Record("", fmt.Sprintf(`{"x": %d}%50000s`, x, "")))
	}
	s := newServer(t, plainTable).start(source) // any error would show
	s.awaitOffsets(each, each)
	s.wantNoWarning()
	s.stop()
	Same(t, sorted(s.held()), Span(0, 2*each))
	if reflect.ValueOf(s.sources.byName["actors"].client).Elem().FieldByName("throttledUntil").Len() == 0 {
		t.Error("no request was throttled")
	}
}

// limitFetches returns once every broker has the quota.
func limitFetches(k *Topic, clientID string, bytesPerSecond float64) {
	alter := kmsg.AlterClientQuotasRequest{Entries: []kmsg.AlterClientQuotasRequestEntry{{
		Entity: []kmsg.AlterClientQuotasRequestEntryEntity{{Type: "client-id", Name: &clientID}},
		Ops:    []kmsg.AlterClientQuotasRequestEntryOp{{Key: "consumer_byte_rate", Value: bytesPerSecond}},
	}}}
	Check(kerr.ErrorForCode(Must(alter.RequestWith(k.T.Context(), k.Client)).Entries[0].ErrorCode))
	describe := kmsg.DescribeClientQuotasRequest{Components: []kmsg.DescribeClientQuotasRequestComponent{{EntityType: "client-id", Match: &clientID}}}
	for _, broker := range k.Client.DiscoveredBrokers() {
		Eventually(k.T, "the quota", func() bool { return len(Must(describe.RequestWith(k.T.Context(), broker)).Entries) > 0 }, func() any { return clientID })
	}
}

// slowProxies stand before the brokers, and hold each reply back. They put their own addresses in the replies.
func slowProxies(t *testing.T, brokers []string, delay time.Duration) (addresses []string) {
	var forwarding sync.WaitGroup
	t.Cleanup(forwarding.Wait)
	onWire := func(address string) string {
		a := Must(net.ResolveTCPAddr("tcp", address))
		return string(binary.BigEndian.AppendUint32([]byte(a.IP.String()), uint32(a.Port)))
	}
	var listeners []net.Listener
	var swaps []string
	for _, broker := range brokers {
		listener := Must(net.Listen("tcp", "127.0.0.1:0"))
		t.Cleanup(func() { listener.Close() })
		listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
		swaps = append(swaps, onWire(broker), onWire(listener.Addr().String()))
	}
	forwardReplies := func(client, broker net.Conn) {
		defer client.Close()
		for size := make([]byte, 4); ; {
			var reply bytes.Buffer
			if _, err := io.ReadFull(broker, size); err != nil {
				return
			}
			_, _ = io.CopyN(&reply, broker, int64(binary.BigEndian.Uint32(size)))
			time.Sleep(delay)
			_, _ = io.WriteString(client, string(size)+strings.NewReplacer(swaps...).Replace(reply.String()))
		}
	}
	for i, listener := range listeners {
		forwarding.Go(func() {
			for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
				broker := Must(net.Dial("tcp", brokers[i]))
				forwarding.Go(func() { _, _ = io.Copy(broker, client); broker.Close() })
				forwarding.Go(func() { forwardReplies(client, broker) })
			}
		})
	}
	return addresses
}

func TestRealKafkaSlowRepliesAreAwaited(t *testing.T) {
	k := parallelTopic(t, 2)
	k.Send(0, Rows(0, 5)...)
	k.Send(1, Rows(5, 10)...)
	alone, grouped := sourceOf(k), groupOf(k)
	alone.Brokers = slowProxies(t, k.Brokers, 1200*time.Millisecond)
	grouped.Brokers = alone.Brokers
	for _, s := range []*server{calmServer(t).start(alone), calmServer(t).start(grouped)} {
		s.awaitOffsets(5, 5)
		s.wantNoWarning()
		s.stop()
		Same(t, sorted(s.held()), Span(0, 10))
	}
}

func TestRealKafkaTheLogCleanerLeavesGaps(t *testing.T) {
	k := parallelTopic(t, 0)
	k.Create(1, "cleanup.policy", "compact", "segment.ms", "1", "min.cleanable.dirty.ratio", "0")
	for _, key := range "axxbxcx" {
		k.Send(0, Record(string(key), `{"x": 1}`))
	}
	time.Sleep(2 * time.Millisecond) // so that the last record starts a segment, and the others can be cleaned
	k.Send(0, Record("z", `{"x": 2}`))
	var got string
	Eventually(t, "compaction", func() bool {
		time.Sleep(100 * time.Millisecond)
		got = readTo(t, newReader(t, sourceOf(k)), 8)
		return got == "0 2×compacted 3 1×compacted 5 6 7"
	}, func() any { return got })
	s := calmServer(t).start(sourceOf(k))
	s.awaitOffsets(8)
	s.wantCounts(counters{Rows: 5, Records: 5})
}

// The brokers end each session after 3 seconds, and hang up on the next request.
func TestRealKafkaSASLSessionsAreRenewedInTime(t *testing.T) {
	k := parallelTopic(t, 1)
	source := groupOf(k)
	source.Brokers = realAddresses(t, "KAFKA_SASL_BROKERS")
	source.SASL = &SASL{Mechanism: "PLAIN", Username: "reader", Password: "hunter2"}
	if _, err := newReader(t, source).Read(t.Context()); !strings.Contains(fmt.Sprint(err), "Invalid username or password") {
		t.Errorf("a wrong password gave %v", err)
	}
	source.SASL.Password = "reader-secret"
	s, r := calmServer(t).start(source), newReader(t, source)
	var failures []error
	sent := int64(0)
	for began := time.Now(); time.Since(began) < 13*time.Second; sent++ {
		k.Send(0, Row(sent))
		if _, err := r.Read(t.Context()); err != nil {
			failures = append(failures, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
	if len(failures) > 2 { // a stalled machine may miss the end of a session, but not of most
		t.Errorf("the reads failed with %v", failures)
	}
	s.awaitOffsets(sent)
	s.wantNoWarning()
	s.wantRows(Span(0, sent)...)
}

func unsignedJWT(life time.Duration) string {
	encode := func(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) + "." }
	return encode(`{"alg": "none"}`) + encode(fmt.Sprintf(`{"sub": "reader", "exp": %d}`, time.Now().Add(life).Unix()))
}

func TestRealKafkaTakesBearerTokensFromEachOrigin(t *testing.T) {
	k := parallelTopic(t, 1)
	k.Send(0, Row(0))
	start := func(oauth OAuth) *server {
		source := sourceOf(k)
		source.Brokers, source.SASL = realAddresses(t, "KAFKA_SASL_BROKERS"), &SASL{Mechanism: "OAUTHBEARER", OAuth: oauth}
		return calmServer(t).start(source)
	}
	fixed := start(OAuth{Token: unsignedJWT(time.Hour), Extensions: map[string]string{"logicalCluster": "lkc-1"}})

	path := filepath.Join(t.TempDir(), "token")
	Check(os.WriteFile(path, []byte(unsignedJWT(-time.Hour)), 0o600))
	rotated := start(OAuth{TokenFile: path})
	rotated.awaitState(retrying, "invalid_token")
	Check(os.WriteFile(path, []byte(unsignedJWT(time.Hour)), 0o600))

	var issued atomic.Int32
	url := TokenServer(t, func(w http.ResponseWriter, _ *http.Request) {
		issued.Add(1)
		fmt.Fprintf(w, `{"access_token": %q, "expires_in": 2}`, unsignedJWT(time.Hour))
	})
	renewed := start(OAuth{TokenURL: url, ClientID: "reader", ClientSecret: "hunter2", Scope: "a b"})
	renewed.await("a third token", func(status) bool { return issued.Load() >= 3 })
	k.Send(0, Row(1))
	for _, s := range []*server{fixed, rotated, renewed} {
		s.awaitOffsets(2)
		s.wantRows(0, 1)
	}
	fixed.wantNoWarning()
	renewed.wantNoWarning()
}

// membersOf returns the instance ids of the members of the topic's Kafka group.
func membersOf(k *Topic) (ids []string) {
	request := kmsg.DescribeGroupsRequest{Groups: []string{groupOf(k).Group}}
	for _, member := range Must(request.RequestWith(k.T.Context(), k.Client)).Groups[0].Members {
		ids = append(ids, *cmp.Or(member.InstanceID, new("")))
	}
	return slices.Sorted(slices.Values(ids))
}

func awaitEach(t *testing.T, partitions int, total int64, processes ...*process) {
	t.Helper()
	Eventually(t, "even shares", func() bool {
		return offsets(processes...) == total && !slices.ContainsFunc(processes, func(p *process) bool { return len(p.source().Partitions) != partitions })
	}, processes[0].log)
}

func TestRealKafkaAKilledMemberComesBackWithNoRebalance(t *testing.T) {
	k := parallelTopic(t, 2)
	Check(k.Client.ProduceSync(t.Context(), numbered(0, 100, 2)...).FirstErr())
	leader := newProcess(t, groupOf(k), "").start()
	awaitEach(t, 2, 100, leader)
	healthy := newProcess(t, groupOf(k), "").start()
	awaitEach(t, 1, 100, leader, healthy)
	joins := func() int { return strings.Count(healthy.log().(string), "joined the group") }
	Eventually(t, "the line in the log", func() bool { return joins() > 0 }, healthy.log)
	before, members := joins(), membersOf(k)

	_ = leader.end(syscall.SIGKILL)
	Check(k.Client.ProduceSync(t.Context(), numbered(100, 200, 2)...).FirstErr())
	awaitEach(t, 1, 200, leader.start(), healthy)
	if joins() != before || !slices.Equal(membersOf(k), members) {
		t.Errorf("the members were %q and are %q, want no change and no rebalance\n%s", members, membersOf(k), healthy.log())
	}
	Same(t, sorted(leader.held(), healthy.held()), Span(0, 200))

	k.Grow(4)
	awaitEach(t, 2, 200, leader, healthy)
	Check(leader.end(syscall.SIGTERM))
	if left := membersOf(k); len(left) != 1 {
		t.Errorf("after SIGTERM the members are %q, want one", left)
	}
}

func TestRealKafkaCopiesOfOneDataDirectorySayItAndShare(t *testing.T) {
	k := parallelTopic(t, 2)
	original, twin := newProcess(t, groupOf(k), "").start(), newProcess(t, groupOf(k), "")
	awaitEach(t, 2, 0, original)
	Check(original.end(syscall.SIGTERM))
	Check(os.CopyFS(filepath.Join(twin.dir, "data"), os.DirFS(filepath.Join(original.dir, "data"))))
	awaitEach(t, 2, 0, original.start())
	awaitEach(t, 1, 0, original, twin.start())
	Check(k.Client.ProduceSync(t.Context(), numbered(0, 100, 2)...).FirstErr())
	awaitEach(t, 1, 100, original, twin)
	Same(t, sorted(original.held(), twin.held()), Span(0, 100))
	if log := original.log().(string); !strings.Contains(log, "copies of one data directory") {
		t.Errorf("the log does not name the cause:\n%s", log)
	}
}
