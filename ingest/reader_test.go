package ingest

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// newReader reads partition 0 from offset 0.
func newReader(t *testing.T, source Source) *broker.Reader {
	client := Must(broker.NewClient(source.clientConfig()))
	t.Cleanup(client.Close)
	return client.NewReader(0, broker.Position{Last: broker.NoFingerprint}, 1<<20)
}

// readTo reads until the position is the given one. It lists each row's offset, and the gaps between them.
func readTo(t *testing.T, r *broker.Reader, next int64) string {
	t.Helper()
	var seen []string
	var compacted int64 // since the last row
	for ctx := Patient(t); r.At.Next != next; {
		f, err := r.Read(ctx)
		if err != nil && (!broker.IsRoutine(err) || !sleep(ctx, 10*time.Millisecond)) {
			t.Fatalf("after %v: %v", seen, err)
		} else if err != nil {
			continue
		}
		for _, m := range f.Messages {
			switch j := m.Jump; {
			case !m.Hidden && compacted > 0:
				seen, compacted = append(seen, fmt.Sprintf("%d×compacted %d", compacted, m.Offset)), 0
			case !m.Hidden:
				seen = append(seen, fmt.Sprint(m.Offset))
			case j != nil && j.Gap && j.Compacted > 0 && j.Lost == 0:
				compacted += j.Compacted
			case j != nil && j.Gap:
				seen = append(seen, fmt.Sprintf("%+v", *j))
			}
		}
		f.Release()
	}
	return strings.Join(seen, " ")
}

func TestCompactedOffsetsAreGapsInOrder(t *testing.T) {
	k := NewTopic(t, 0)
	k.Create(1, "cleanup.policy", "compact")
	for _, keys := range []string{"xaxxb", "x", "xc", "dx", "x", "e"} {
		var records []*kgo.Record
		for _, key := range keys {
			records = append(records, Record(string(key), `{"x": 0}`))
		}
		k.Send(0, records...)
	}
	k.Fake.Compact()
	r := newReader(t, sourceOf(k))
	r.At = Must(r.Locate(t.Context(), kafka.FirstOffset))
	want := "1 2×compacted 4 2×compacted 7 8 1×compacted 10 11"
	if got := strings.TrimPrefix(readTo(t, r, 12), "1×compacted "); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestLocateFindsBothEndsAndTimes(t *testing.T) {
	k := NewTopic(t, 1)
	start := time.Now().UnixMilli()
	for x := range int64(4) {
		r := Row(x)
		r.Timestamp = time.UnixMilli(start + 10*x)
		k.Send(0, r)
	}
	k.Expire(0, 1)
	k.Transactor("open").Open(Row(4))
	r := newReader(t, sourceOf(k))
	for which, want := range map[int64]int64{kafka.FirstOffset: 1, kafka.LastOffset: 4, 0: 1, start + 11: 2, start + 20: 2, start + 1e9: 4} {
		if at := Must(r.Locate(t.Context(), which)); at.Next != want || at.TopicID != k.ID || at.Last != broker.NoFingerprint {
			t.Errorf("%d gives %+v, want offset %d of topic %x", which, at, want, k.ID)
		}
	}
}

func TestAPositionWithNoLineageGainsOneAndKeepsItAsJSON(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 2)...)
	r := newReader(t, sourceOf(k))
	readTo(t, r, 2)
	stored := fmt.Sprintf(`{"next":2,"last":{"offset":1,"sum":%d}}`, r.At.Last.Sum)
	r = newReader(t, sourceOf(k))
	Check(json.Unmarshal([]byte(stored), &r.At))
	if f := Must(r.Read(t.Context())); len(f.Messages) != 1 || f.Messages[0].Jump.Gap || f.Messages[0].After().TopicID != k.ID {
		t.Fatalf("got %+v, want one jump that brings the topic's id", f.Messages)
	}
	k.Send(0, Row(2))
	readTo(t, r, 3)
	text, back := Must(json.Marshal(r.At)), broker.Position{}
	Check(json.Unmarshal(text, &back))
	if want := fmt.Sprintf(`"topic_id":"%v","leader_epoch":{"number":0,"since":2,"previous":-1}}`, base64.RawURLEncoding.EncodeToString(k.ID[:])); back != r.At || !strings.HasSuffix(string(text), want) {
		t.Errorf("%s gives %+v, want it to end with %s and give %+v", text, back, want, r.At)
	}
}

// With no record to compare, only the id shows the change.
func TestARecreatedTopicIsNoticedBeforeAnythingWasRead(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		for _, stopped := range []bool{false, true} {
			t.Run(fmt.Sprintf("group %v, restart %v", grouped, stopped), func(t *testing.T) {
				k := NewTopic(t, 1)
				k.Send(0, Rows(0, 100)...)
				source := sourceOf(k)
				if grouped {
					source = groupOf(k)
				}
				source.Start = startLatest
				s := newServer(t, plainTable).start(source)
				s.awaitOffsets(100)
				if stopped {
					s.stop()
				}
				k.Recreate()
				k.Send(0, Rows(0, 300)...)
				if stopped {
					s.start(source)
				}
				s.awaitState(failed, "--offset earliest")
				s.wantRows()
			})
		}
	}
}

func TestOlderBrokersAreReadAndTheirRecreatedTopicsNoticed(t *testing.T) {
	for name, versions := range map[string]*kversion.Versions{
		"0.11": kversion.V0_11_0(), "2.1": kversion.V2_1_0(), "2.4": kversion.V2_4_0(), "2.8": kversion.V2_8_0(), "3.1": kversion.V3_1_0(),
	} {
		t.Run(name, func(t *testing.T) {
			k := NewTopic(t, 0, kfake.MaxVersions(versions))
			fill := func(first, end int64) {
				Check(k.Fake.CreateTopic(k.Name, 1, nil))
				k.Client = k.Connect()
				k.Send(0, Rows(first, end)...)
			}
			fill(0, 3)
			s := newServer(t, plainTable)
			s.options.HasDataDir = true
			s.start(groupOf(k)).awaitOffsets(3)
			s.stop()
			Check(k.Fake.DeleteTopic(k.Name))
			fill(100, 109)
			s.start(groupOf(k)).awaitState(failed, "deleted and made again")
			s.wantRows(0, 1, 2)
		})
	}
}

func TestEachErrorOfAReadIsRoutineOrSaysWhatToDo(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(0))
	Check(k.Fake.MoveTopicPartition(k.Name, 0, (k.Fake.LeaderFor(k.Name, 0)+1)%3))
	for code, want := range map[*kerr.Error]string{
		kerr.NotLeaderForPartition: "", kerr.LeaderNotAvailable: "", kerr.ReplicaNotAvailable: "", kerr.KafkaStorageError: "",
		kerr.FencedLeaderEpoch: "", kerr.UnknownLeaderEpoch: "", kerr.OffsetNotAvailable: "", kerr.RequestTimedOut: "",
		kerr.UnknownTopicOrPartition: "", kerr.UnknownTopicID: "", kerr.InconsistentTopicID: "",
		kerr.TopicAuthorizationFailed: "grant the source's principal Read", kerr.CorruptMessage: "CRC", kerr.UnknownServerError: "Unknown",
	} {
		for _, key := range []kmsg.Key{kmsg.Metadata, kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch, kmsg.Fetch} {
			r := newReader(t, sourceOf(k))
			r.At.TopicID, r.At.LeaderEpoch.Previous = k.ID, -1 // at the start of epoch 0
			fault := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Topic: k.Name, Err: code, Count: -1})
			_, err := r.Locate(t.Context(), kafka.FirstOffset)
			if err == nil {
				_, err = r.Read(t.Context())
			}
			fault.Remove()
			if err == nil || broker.IsRoutine(err) != (want == "") || !strings.Contains(err.Error(), want) {
				t.Errorf("%s of %s: got %v, routine %v; want %q", code.Message, key.Name(), err, broker.IsRoutine(err), want)
			} else if got := readTo(t, r, 1); got != "0" {
				t.Errorf("after %s of %s: got %s, want the record", code.Message, key.Name(), got)
			}
		}
	}
}

func TestAnEarlierElectionDoesNotUndoARewindToAnOffset(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 3)...)
	Check(k.Fake.MoveTopicPartition(k.Name, 0, (k.Fake.LeaderFor(k.Name, 0)+1)%3))
	k.Send(0, Rows(3, 8)...)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(8)
	Check(s.rewind(6))
	s.awaitOffsets(8)
	s.wantRows(append(Span(0, 8), 6, 7)...)
}
