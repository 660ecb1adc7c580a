//go:build realkafka

package ingest

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/tensor"
)

// These tests need Apache Kafka at KAFKA_BROKERS and the server's binary at REPLAYRING: run `make test-kafka`.

func useRealKafka(t *testing.T) {
	RealBrokers = realAddresses(t, "KAFKA_BROKERS")
	t.Cleanup(func() { RealBrokers = nil })
}

func TestRealKafkaAgreesWithTheFake(t *testing.T) {
	useRealKafka(t)
	for name, test := range map[string]func(*testing.T){
		"order":            TestAllPartitionsAreReadInOrder,
		"codecs":           TestEveryCodecIsRead,
		"transactions":     TestOnlyCommittedRecordsGoIn,
		"open transaction": TestAnOpenTransactionHoldsBackWhatFollows,
		"inside an abort":  TestARestartInsideAnAbortedTransactionTakesNoneOfIt,
		"missing topic":    TestAMissingTopicIsAwaitedAndNeverCreated,
		"latest":           TestLatestAppliesOnlyToTheFirstStart,
		"retention":        TestRecordsLostToRetentionAreCounted,
		"recreated topic":  TestARecreatedTopicStopsTheSource,
		"recreated unread": TestARecreatedTopicIsNoticedBeforeAnythingWasRead,
		"locate":           TestLocateFindsBothEndsAndTimes,
		"dead letters":     TestBadRecordsAreSkippedAndSentToTheDeadLetterTopic,
		"large letters":    TestADeadLetterThatIsTooLargeGoesWithoutItsValue,
		"new partitions":   TestAGroupReadsNewPartitionsFromTheirStart,
		"paused member":    TestAPausedMemberHandsOnOnlyWhatItTook,
		"next owner":       TestTheNextOwnerDropsRepeatsAndKnowsTheLog,
		"lost log":         TestAServerThatLostTheEndOfItsLogReadsItsOwnRecordsAgain,
		"backlog":          TestABacklogOnUnevenPartitionsIsFedInTheOrderOfItsTimestamps,
		"mended format":    TestMendingTheFormatBringsEveryRecordBack,
		"no key":           TestAStreamThatIsSpreadOverPartitionsIsNeverJoinedWrongly,
		"rewind":           TestAnEarlierOwnerFollowsARewind,
		"one topic":        TestAGroupServesOneTopic,
	} {
		t.Run(name, test)
	}
}

// process is the real server with a data directory of its own.
type process struct {
	t       *testing.T
	dir     string
	command *exec.Cmd
	url     string
}

var (
	servingLine = regexp.MustCompile(`serving.*?(127\.0\.0\.1:\d+)`)
	web         = http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
)

func newProcess(t *testing.T, source Source, tableKeys string) *process {
	p := &process{t: t, dir: t.TempDir()}
	config := fmt.Sprintf(`{"tables": {"replay": {"capacity": 2000000, "fields": {"x": {"dtype": "int64"}}%s}}, "sources": {"actors": %s}}`,
		tableKeys, Must(json.Marshal(source)))
	Check(os.WriteFile(filepath.Join(p.dir, "config.yaml"), []byte(config), 0o600))
	t.Cleanup(func() {
		if p.command != nil {
			_ = p.end(syscall.SIGKILL)
		}
	})
	return p
}

func (p *process) log() any { return string(Must(os.ReadFile(filepath.Join(p.dir, "log")))) }

func (p *process) start() *process {
	log := Must(os.Create(filepath.Join(p.dir, "log")))
	defer log.Close()
	p.command = exec.Command(os.Getenv("REPLAYRING"), "serve", "--listen", "127.0.0.1:0", "--config", "config.yaml", "--data-dir", "data")
	p.command.Dir, p.command.Stdout, p.command.Stderr = p.dir, log, log
	Check(p.command.Start())
	Eventually(p.t, "the server", func() bool {
		found := servingLine.FindStringSubmatch(p.log().(string))
		if found == nil {
			return false
		}
		p.url = "http://" + found[1]
		code, _ := p.ask(http.MethodGet, "/readyz")
		return code == http.StatusOK
	}, p.log)
	return p
}

func (p *process) end(signal syscall.Signal) error {
	Check(p.command.Process.Signal(signal))
	command := p.command
	p.command = nil
	return command.Wait()
}

func (p *process) ask(method, path string) (int, []byte) {
	request := Must(http.NewRequestWithContext(p.t.Context(), method, p.url+path, nil))
	if strings.HasPrefix(path, "/v1/tables/replay/") {
		request.Header.Set("Accept", "application/x-safetensors")
	}
	response, err := web.Do(request)
	Check(err)
	defer response.Body.Close()
	return response.StatusCode, Must(io.ReadAll(response.Body))
}

func (p *process) post(path string) []byte {
	code, body := p.ask(http.MethodPost, path)
	if code != http.StatusOK {
		p.t.Fatalf("POST %s: %d %s\n%s", path, code, body, p.log())
	}
	return body
}

type figures struct {
	Appended, Rows int64
	Partitions     []struct{ Offset int64 }
}

func (p *process) figures(path string) (f figures) {
	_, body := p.ask(http.MethodGet, path)
	Check(json.Unmarshal(body, &f))
	return f
}

func (p *process) source() figures { return p.figures("/v1/sources/actors") }
func (p *process) appended() int64 { return p.figures("/v1/tables/replay").Appended }

func (p *process) held() []int64 {
	body := p.post("/v1/tables/replay/scan?n=2000000")
	decoder := tensor.Decoder{DTypeOf: func(string) (tensor.DType, error) { return tensor.Int64, nil }}
	return int64Columns(Must(decoder.Safetensors(body)))["x"]
}

// numbered returns rows spread over the partitions. Half have no seq, so that offsets alone must suffice.
func numbered(first, end int64, partitions int32) (records []*kgo.Record) {
	for _, x := range Span(first, end) {
		r := Row(x)
		if x%2 == 0 {
			r = Sequenced(x, "load", int(x))
		}
		r.Partition = int32(x/2) % partitions
		records = append(records, r)
	}
	return records
}

// The topic is filled first, and a rate limit lets rows in as samples are drawn. So every kill finds the server
// inside its batches with records waiting, just after a sample has woken its source.
func TestRealKafkaRowsSurviveKillsExactlyOnce(t *testing.T) {
	useRealKafka(t)
	const total, kills, seed = 100_000, 20, 1
	k := NewTopic(t, 4)
	Check(k.Client.ProduceSync(t.Context(), numbered(0, total, 4)...).FirstErr())
	p := newProcess(t, sourceOf(k), `, "rate_limit": {"samples_per_insert": 1, "tolerance": 1}`)
	random := rand.New(rand.NewPCG(seed, 0))
	sample := func(n int) { p.post(fmt.Sprintf("/v1/tables/replay/sample?n=%d&timeout=2m&fields=", n)) }
	var restored []int64
	p.start()
	for kill := range int64(kills) {
		for p.appended() < (kill+1)*total/(kills+2) {
			sample(1 + random.IntN(300))
		}
		if kill%5 == 2 {
			p.post("/v1/snapshot")
		}
		seen := p.appended()
		sample(500 + random.IntN(500))
		time.Sleep(time.Duration(random.IntN(300)) * time.Microsecond)
		_ = p.end(syscall.SIGKILL)
		now := p.start().appended()
		if now < seen || now >= total || kill > 0 && now <= restored[kill-1] {
			t.Fatalf("seed %d: kill %d left %d rows, after %d were seen and earlier kills left %v: want ingest in progress", seed, kill+1, now, seen, restored)
		}
		restored = append(restored, now)
	}
	t.Logf("rows after each kill: %v", restored)
	sample(2 * total)
	Eventually(t, "every offset", func() bool { return offsets(p) == total }, p.log)
	Same(t, sorted(p.held()), Span(0, total))
}

// startLoad sends numbered rows until stop, which returns how many.
func startLoad(k *Topic, partitions int32) (stop func() int64) {
	ctx, cancel := context.WithCancel(k.T.Context())
	var sender sync.WaitGroup
	var sent int64
	sender.Go(func() {
		for ; sleep(ctx, 5*time.Millisecond); sent += 48 {
			if err := k.Client.ProduceSync(context.Background(), numbered(sent, sent+48, partitions)...).FirstErr(); err != nil {
				k.T.Error(err)
			}
		}
	})
	stop = func() int64 {
		cancel()
		sender.Wait()
		return sent
	}
	k.T.Cleanup(func() { stop() })
	return stop
}

func offsets(processes ...*process) (total int64) {
	for _, p := range processes {
		for _, partition := range p.source().Partitions {
			total += partition.Offset
		}
	}
	return total
}

func TestRealKafkaGroupOfThreeHoldsEachRowOnce(t *testing.T) {
	useRealKafka(t)
	k := NewTopic(t, 6)
	a, b, c := newProcess(t, groupOf(k), ""), newProcess(t, groupOf(k), ""), newProcess(t, groupOf(k), "")
	stopLoad := startLoad(k, 6)
	var members []*process
	for _, p := range []*process{a, b, c, a, b, a, c, b, c} {
		if i := slices.Index(members, p); i < 0 {
			members = append(members, p.start())
		} else if members = slices.Delete(members, i, i+1); p.end(syscall.SIGTERM) != nil {
			t.Fatalf("the server did not stop cleanly: %s", p.log())
		}
		for _, member := range members {
			Eventually(t, "an even share", func() bool { return len(member.source().Partitions) == 6/len(members) }, member.log)
			before := member.source().Rows
			Eventually(t, "rows to go in", func() bool { return member.source().Rows > before+200 }, member.log)
		}
	}
	total := stopLoad()
	Eventually(t, "every offset", func() bool { return offsets(a, b, c) == total }, a.log)
	t.Logf("%d rows: %d, %d and %d", total, a.appended(), b.appended(), c.appended())
	Same(t, sorted(a.held(), b.held(), c.held()), Span(0, total))
}
