package ingest

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

// newReader reads partition 0 from offset 0.
func newReader(t *testing.T, source Source) *reader {
	r := &reader{client: must(newClient(source)), maxValue: 1 << 20, at: position{Last: noFingerprint}}
	t.Cleanup(r.client.close)
	return r
}

// readTo reads until the position is the given one. It lists each row's offset, and the gaps between them.
func readTo(t *testing.T, r *reader, next int64) string {
	t.Helper()
	var seen []string
	var compacted int64 // since the last row
	for ctx := patient(t); r.at.Next != next; {
		f, err := r.read(ctx)
		if err != nil && (!isRoutine(err) || !sleep(ctx, 10*time.Millisecond)) {
			t.Fatalf("after %v: %v", seen, err)
		} else if err != nil {
			continue
		}
		for _, m := range f.messages {
			switch j := m.jump; {
			case !m.hidden && compacted > 0:
				seen, compacted = append(seen, fmt.Sprintf("%d×compacted %d", compacted, m.offset)), 0
			case !m.hidden:
				seen = append(seen, fmt.Sprint(m.offset))
			case j != nil && j.gap && j.compacted > 0 && j.lost == 0:
				compacted += j.compacted
			case j != nil && j.gap:
				seen = append(seen, fmt.Sprintf("%+v", *j))
			}
		}
		f.release()
	}
	return strings.Join(seen, " ")
}

func TestCompactedOffsetsAreGapsInOrder(t *testing.T) {
	k := newTopic(t, 0)
	k.create(1, "cleanup.policy", "compact")
	for _, keys := range []string{"xaxxb", "x", "xc", "dx", "x", "e"} {
		var records []*kgo.Record
		for _, key := range keys {
			records = append(records, record(string(key), `{"x": 0}`))
		}
		k.send(0, records...)
	}
	k.fake.Compact()
	r := newReader(t, k.source())
	r.at = must(r.locate(t.Context(), kafka.FirstOffset))
	want := "1 2×compacted 4 2×compacted 7 8 1×compacted 10 11"
	if got := strings.TrimPrefix(readTo(t, r, 12), "1×compacted "); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOffsetsMissingFromMarkersAndAbortedBatchesAreNoGap(t *testing.T) {
	const transactional, control = 0x10, 0x20
	thinned := sealed(kmsg.RecordBatch{
		FirstOffset: 1, Attributes: transactional, ProducerID: 7, LastOffsetDelta: 2, NumRecords: 1, Records: packed(kmsg.Record{OffsetDelta: 1}),
	})
	emptyMarker := sealed(kmsg.RecordBatch{FirstOffset: 4, Attributes: transactional | control, ProducerID: 7})
	log := slices.Concat(batch(0, 0, 0), thinned, emptyMarker, batch(5, 5, 5), batch(7, 9, 7))
	var gaps []int64
	for _, m := range must(readBatches(&partitionReply{batches: log, aborted: []transaction{{7, 1}}}, roomy)).messages {
		if m.jump != nil && m.jump.gap {
			gaps = append(gaps, m.offset, m.jump.compacted)
		}
	}
	same(t, gaps, []int64{6, 1, 9, 2})
}

func TestAGapKeepsTheLastFingerprint(t *testing.T) {
	r := &reader{leader: &leader{}, at: position{Last: fingerprint{Offset: 0, Sum: 5}, Next: 1}}
	q := roomy
	q.offset = 1
	f := resultOf(q, batch(1, 4, 2))
	r.complete(f)
	if first, last := f.messages[0].after(), f.messages[2].after(); first.Last != r.at.Last || last.Last != f.messages[1].fingerprint() || last.Next != 5 {
		t.Errorf("the jumps lead to %+v and %+v", first, last)
	}
}

func TestLocateFindsBothEndsAndTimes(t *testing.T) {
	k := newTopic(t, 1)
	start := time.Now().UnixMilli()
	for x := range int64(4) {
		r := row(x)
		r.Timestamp = time.UnixMilli(start + 10*x)
		k.send(0, r)
	}
	k.expire(0, 1)
	k.transactor("open").open(row(4))
	r := newReader(t, k.source())
	for which, want := range map[int64]int64{kafka.FirstOffset: 1, kafka.LastOffset: 4, 0: 1, start + 11: 2, start + 20: 2, start + 1e9: 4} {
		if at := must(r.locate(t.Context(), which)); at.Next != want || at.TopicID != k.id || at.Last != noFingerprint {
			t.Errorf("%d gives %+v, want offset %d of topic %v", which, at, want, topicID(k.id))
		}
	}
}

func TestAPositionWithNoLineageGainsOneAndKeepsItAsJSON(t *testing.T) {
	k := newTopic(t, 1)
	k.send(0, rows(0, 2)...)
	r := newReader(t, k.source())
	readTo(t, r, 2)
	stored := fmt.Sprintf(`{"next":2,"last":{"offset":1,"sum":%d}}`, r.at.Last.Sum)
	r = newReader(t, k.source())
	check(json.Unmarshal([]byte(stored), &r.at))
	if f := must(r.read(t.Context())); len(f.messages) != 1 || f.messages[0].jump.gap || f.messages[0].after().TopicID != k.id {
		t.Fatalf("got %+v, want one jump that brings the topic's id", f.messages)
	}
	k.send(0, row(2))
	readTo(t, r, 3)
	text, back := must(json.Marshal(r.at)), position{}
	check(json.Unmarshal(text, &back))
	if want := fmt.Sprintf(`"topic_id":"%v","leader_epoch":{"number":0,"since":2,"previous":-1}}`, topicID(k.id)); back != r.at || !strings.HasSuffix(string(text), want) {
		t.Errorf("%s gives %+v, want it to end with %s and give %+v", text, back, want, r.at)
	}
}

// With no record to compare, only the id shows the change.
func TestARecreatedTopicIsNoticedBeforeAnythingWasRead(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		for _, stopped := range []bool{false, true} {
			t.Run(fmt.Sprintf("group %v, restart %v", grouped, stopped), func(t *testing.T) {
				k := newTopic(t, 1)
				k.send(0, rows(0, 100)...)
				source := k.source()
				if grouped {
					source = k.group()
				}
				source.Start = startLatest
				s := newServer(t, plainTable).start(source)
				s.awaitOffsets(100)
				if stopped {
					s.stop()
				}
				k.recreate()
				k.send(0, rows(0, 300)...)
				if stopped {
					s.start(source)
				}
				s.awaitState(failed, "--offset earliest")
				s.wantRows()
			})
		}
	}
}

func TestARecreatedTopicIsNoticedInAPartitionThatItLacks(t *testing.T) {
	k := newTopic(t, 2)
	r := newReader(t, k.source())
	r.partition = 1
	r.at = must(r.locate(t.Context(), kafka.LastOffset))
	k.recreate()
	if _, err := r.read(t.Context()); !errors.Is(err, errReplaced) {
		t.Errorf("got %v, want errReplaced", err)
	}
}

func TestOlderBrokersAreReadAndTheirRecreatedTopicsNoticed(t *testing.T) {
	for name, versions := range map[string]*kversion.Versions{
		"0.11": kversion.V0_11_0(), "2.1": kversion.V2_1_0(), "2.4": kversion.V2_4_0(), "2.8": kversion.V2_8_0(), "3.1": kversion.V3_1_0(),
	} {
		t.Run(name, func(t *testing.T) {
			k := newTopic(t, 0, kfake.MaxVersions(versions))
			fill := func(first, end int64) {
				check(k.fake.CreateTopic(k.name, 1, nil))
				k.client = k.connect()
				k.send(0, rows(first, end)...)
			}
			fill(0, 3)
			s := newServer(t, plainTable)
			s.options.HasDataDir = true
			s.start(k.group()).awaitOffsets(3)
			s.stop()
			check(k.fake.DeleteTopic(k.name))
			fill(100, 109)
			s.start(k.group()).awaitState(failed, "deleted and made again")
			s.wantRows(0, 1, 2)
		})
	}
}

func TestAReaderGoesBackToWhereTheLogsDiverge(t *testing.T) {
	// Each case has read up to offset 100. The leader's log is given by the first offset of each of its epochs.
	for name, c := range map[string]struct {
		read   epochSpan
		starts map[int32]int64
		want   int64
	}{
		"a clean election":             {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 100}, 100},
		"a clean one, with a backlog":  {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 110}, 100},
		"an epoch with no record":      {epochSpan{2, 100, noEpoch}, map[int32]int64{0: 0, 4: 100}, 100},
		"older records after latest":   {epochSpan{2, 90, noEpoch}.including(1, 90, 100), map[int32]int64{1: 0, 4: 110}, 100},
		"part of the epoch is lost":    {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 2: 50, 4: 70}, 70},
		"the whole epoch is lost":      {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 4: 40}, 40},
		"the leader had more before":   {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 4: 110}, 50},
		"an epoch that was never read": {epochSpan{2, 50, 0}, map[int32]int64{0: 0, 1: 40, 4: 110}, 40},
		"nothing is left":              {epochSpan{2, 50, 0}, map[int32]int64{4: 0}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			k := newTopic(t, 1)
			for range 4 {
				check(k.fake.MoveTopicPartition(k.name, 0, (k.fake.LeaderFor(k.name, 0)+1)%3))
			}
			k.send(0, rows(0, 120)...)
			k.fake.ControlKey(int16(kmsg.OffsetForLeaderEpoch), func(request kmsg.Request) (kmsg.Response, error, bool) {
				k.fake.KeepControl()
				asked := request.(*kmsg.OffsetForLeaderEpochRequest).Topics[0].Partitions[0].LeaderEpoch
				response := request.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
				response.Topics = []kmsg.OffsetForLeaderEpochResponseTopic{{Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{endOffsetFor(asked, c.starts)}}}
				return response, nil, true
			})
			r := newReader(t, k.source())
			old := position{100, noFingerprint, lineage{k.id, c.read}}
			r.at = old
			first := must(r.read(t.Context())).messages[0]
			if c.want == 100 {
				if first.jump != nil || first.offset != 100 {
					t.Errorf("got %+v, want the record at offset 100", first)
				}
			} else if first.jump == nil || !first.jump.gap || first.jump.truncated != 100-c.want || r.at.Next != c.want || !old.before(r.at) || r.at.before(old) {
				t.Errorf("got %+v to %+v, want a gap that leads to offset %d", first.jump, r.at, c.want)
			} else if next := must(r.read(t.Context())).messages[0]; next.offset != c.want {
				t.Errorf("then got offset %d, want %d", next.offset, c.want)
			}
		})
	}
}

// endOffsetFor answers as a broker's cache of leader epochs does, for an epoch before its newest.
func endOffsetFor(asked int32, starts map[int32]int64) kmsg.OffsetForLeaderEpochResponseTopicPartition {
	answer := kmsg.OffsetForLeaderEpochResponseTopicPartition{LeaderEpoch: asked}
	for epoch := int32(0); ; epoch++ {
		if start, ok := starts[epoch]; ok && epoch > asked {
			answer.EndOffset = start
			return answer
		} else if ok {
			answer.LeaderEpoch = epoch
		}
	}
}

func TestALeaderFromAnEarlierEpochIsNotBelieved(t *testing.T) {
	k := newTopic(t, 1)
	r := newReader(t, k.source())
	r.at = position{100, noFingerprint, lineage{k.id, startOfEpoch(1, 50)}}
	if _, err := r.read(t.Context()); !isRoutine(err) || r.at.Next != 100 {
		t.Errorf("got %v at offset %d, want a routine error at 100", err, r.at.Next)
	}
}

func TestEachErrorOfAReadIsRoutineOrSaysWhatToDo(t *testing.T) {
	k := newTopic(t, 1)
	k.send(0, row(0))
	check(k.fake.MoveTopicPartition(k.name, 0, (k.fake.LeaderFor(k.name, 0)+1)%3))
	for code, want := range map[*kerr.Error]string{
		kerr.NotLeaderForPartition: "", kerr.LeaderNotAvailable: "", kerr.ReplicaNotAvailable: "", kerr.KafkaStorageError: "",
		kerr.FencedLeaderEpoch: "", kerr.UnknownLeaderEpoch: "", kerr.OffsetNotAvailable: "", kerr.RequestTimedOut: "",
		kerr.UnknownTopicOrPartition: "", kerr.UnknownTopicID: "", kerr.InconsistentTopicID: "",
		kerr.TopicAuthorizationFailed: "grant the source's principal Read", kerr.CorruptMessage: "CRC", kerr.UnknownServerError: "Unknown",
	} {
		for _, key := range []kmsg.Key{kmsg.Metadata, kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch, kmsg.Fetch} {
			r := newReader(t, k.source())
			r.at.lineage = lineage{k.id, startOfEpoch(0, 0)}
			fault := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Topic: k.name, Err: code, Count: -1})
			_, err := r.locate(t.Context(), kafka.FirstOffset)
			if err == nil {
				_, err = r.read(t.Context())
			}
			fault.Remove()
			if err == nil || isRoutine(err) != (want == "") || !strings.Contains(err.Error(), want) {
				t.Errorf("%s of %s: got %v, routine %v; want %q", code.Message, key.Name(), err, isRoutine(err), want)
			} else if got := readTo(t, r, 1); got != "0" {
				t.Errorf("after %s of %s: got %s, want the record", code.Message, key.Name(), got)
			}
		}
	}
}

func TestAJumpPastDeletedRecordsKeepsTheTopicsID(t *testing.T) {
	k := newTopic(t, 2)
	r := newReader(t, k.source())
	r.partition = 1
	k.send(1, rows(0, 5)...)
	k.expire(1, 3)
	if m := must(r.read(t.Context())).messages[0]; m.jump.lost != 3 || r.at.Next != 3 || r.at.TopicID != k.id {
		t.Errorf("got %+v to %+v, want 3 lost and the topic's id", m.jump, r.at)
	}
}

func TestAnEarlierElectionDoesNotUndoARewindToAnOffset(t *testing.T) {
	k := newTopic(t, 1)
	k.send(0, rows(0, 3)...)
	check(k.fake.MoveTopicPartition(k.name, 0, (k.fake.LeaderFor(k.name, 0)+1)%3))
	k.send(0, rows(3, 8)...)
	s := newServer(t, plainTable).start(k.source())
	s.awaitOffsets(8)
	check(s.rewind(6))
	s.awaitOffsets(8)
	s.wantRows(append(span(0, 8), 6, 7)...)
}
