package ingest

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// awaitShares waits until the servers hold even shares of the partitions, and have read total offsets between them.
func awaitShares(t *testing.T, partitions int, total int64, servers ...*server) {
	t.Helper()
	var seen []status
	Eventually(t, "even shares", func() bool {
		seen = seen[:0]
		owners, read := map[int32]int{}, int64(0)
		for _, s := range servers {
			got := s.status()
			if seen = append(seen, got); got.State != running || len(got.Partitions) < partitions/len(servers) {
				return false
			}
			for _, p := range got.Partitions {
				owners[p.Partition]++
				read += p.Offset
			}
		}
		return len(owners) == partitions && slices.Max(slices.Collect(maps.Values(owners))) == 1 && read == total
	}, func() any { return seen })
}

func TestMembersThatComeAndGoTakeEachRowOnce(t *testing.T) {
	k := NewTopic(t, 6)
	a, b, c := newServer(t, plainTable), newServer(t, plainTable), newServer(t, plainTable)
	sent := int64(0)
	send := func() {
		for partition := range int32(6) {
			k.Send(partition, Rows(sent, sent+50)...)
			sent += 50
		}
	}
	var members []*server
	for _, s := range []*server{a, b, c, a, b, a, c} {
		send()
		if i := slices.Index(members, s); i >= 0 {
			s.stop()
			members = slices.Delete(members, i, i+1)
		} else {
			s.options.timing.commit = time.Hour // only the handoff commits
			members = append(members, s.start(groupOf(k)))
		}
		send()
		awaitShares(t, 6, sent, members...)
	}
	Same(t, sorted(a.held(), b.held(), c.held()), Span(0, sent))
}

func TestAGroupReadsNewPartitionsFromTheirStart(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, Row(-1))
	source := groupOf(k)
	source.Start = startLatest
	a, b := newServer(t, plainTable).start(source), newServer(t, plainTable).start(source)
	awaitShares(t, 2, 1, a, b)
	k.Grow(4)
	k.Send(2, Row(0))
	k.Send(3, Row(1))
	awaitShares(t, 4, 3, a, b)
	Same(t, sorted(a.held(), b.held()), Span(0, 2))
}

func TestAPausedMemberHandsOnOnlyWhatItTook(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, Rows(0, 10)...)
	k.Send(1, Rows(10, 20)...)
	full := newServer(t, queueTable).start(groupOf(k))
	full.awaitState(paused, "")
	other := newServer(t, plainTable).start(groupOf(k))
	other.await("one partition", func(got status) bool { return len(got.Partitions) == 1 && got.Partitions[0].Offset == 10 })
	full.stop()
	other.awaitOffsets(10, 10)
	Same(t, sorted(full.held(), other.held()), Span(0, 20))
}

func TestNothingIsCommittedBeforeItIsDurableAndHeartbeatsGoOn(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable).start(groupOf(k))
	Eventually(t, "the first commit", func() bool { return k.Committed() == 0 }, func() any { return s.status() })
	s.journal.syncs.Lock()
	k.Send(0, Rows(0, 5)...)
	s.awaitOffsets(5)
	beats := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Observe: true, Count: -1})
	err := beats.Wait(Patient(t), 10) // as many commits were due
	closed := make(chan error)
	go func() { closed <- s.sources.Close() }()
	err = errors.Join(err, beats.Wait(Patient(t), 30))
	early := k.Committed()
	s.journal.syncs.Unlock()
	Check(<-closed)
	if late := k.Committed(); err != nil || early != 0 || late != 5 {
		t.Errorf("heartbeats: %v; committed %d during the sync and %d after it, want 0 and 5", err, early, late)
	}
}

func TestAFailedHandoffIsReportedAndTheStoredOffsetStillCounts(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	s.options.timing.handoff = 50 * time.Millisecond
	s.start(groupOf(k))
	Eventually(t, "the first commit", func() bool { return k.Committed() == 0 }, func() any { return s.status() })
	refusing := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.CoordinatorNotAvailable, Count: -1})
	k.Send(0, Rows(0, 5)...)
	s.awaitOffsets(5)
	if s.sources.Close() == nil {
		t.Error("Close hid the failed handoff")
	}
	refusing.Remove()
	k.Send(0, Row(5))
	s.start(groupOf(k)).awaitOffsets(6)
	s.wantRows(Span(0, 6)...)
	Eventually(t, "the commit", func() bool { return k.Committed() == 6 }, func() any { return s.status() })
}

func TestAMemberCutOffFromItsCoordinatorStopsReading(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	s.options.timing.session = time.Second
	s.start(groupOf(k)).awaitOffsets(0)
	cut := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat, kmsg.JoinGroup}, Err: kerr.CoordinatorNotAvailable, Count: -1})
	s.await("no partitions", func(got status) bool { return got.State == retrying && len(got.Partitions) == 0 })
	k.Send(0, Row(0))
	cut.Remove()
	s.awaitOffsets(1)
	s.wantRows(0)
}

func TestTheNextOwnerDropsRepeatsAndKnowsTheLog(t *testing.T) {
	k := NewTopic(t, 1)
	for i := range 2 * maxCommittedWriters {
		k.Send(0, Sequenced(0, strconv.Itoa(i), 4))
	}
	first := newServer(t, plainTable).start(groupOf(k))
	first.awaitOffsets(2 * maxCommittedWriters)
	first.stop()
	k.Send(0, Sequenced(-1, strconv.Itoa(maxCommittedWriters), 4), Sequenced(1, strconv.Itoa(maxCommittedWriters), 5))
	second := newServer(t, plainTable).start(groupOf(k))
	second.awaitOffsets(2*maxCommittedWriters + 2)
	second.wantRows(1)
	second.stop()
	last := second.sources.byName["actors"].partitions[0].offsetToCommit(&committedOffset{Position: nowhere})
	if text := last.metadata(); len(text) > 4096 || decodeCommittedOffset(last.Next, text).Position != last.Position {
		t.Errorf("metadata of %d bytes gives %+v, want %+v", len(text), decodeCommittedOffset(last.Next, text).Position, last.Position)
	}
}

func TestAMemberDoesNotCommitOldOffsetsToARecreatedTopic(t *testing.T) {
	k, s := recreatedAfterThreeRows(t)
	k.Send(0, Rows(10, 20)...)
	s.options.timing.commit = time.Hour
	s.start(groupOf(k)).awaitState(failed, "deleted and made again")
	s.stop()
	if got := k.Committed(); got != -1 {
		t.Errorf("the group's offset is %d, want none", got)
	}
}

func TestAGroupServesOneTopic(t *testing.T) {
	k := NewTopic(t, 1)
	newServer(t, plainTable).start(groupOf(k)).awaitOffsets(0)
	other := k.Sibling("-other")
	other.Create(1)
	source := groupOf(k)
	source.Topic = other.Name
	newServer(t, plainTable).start(source).awaitState(retrying, "in use for another topic")
}

func TestAssignmentIsEvenAndMovesTheFewestPartitions(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		count, size := random.IntN(20), 1+random.IntN(6)
		members, owner, owned := map[string]storedOffsets{}, map[int32]string{}, make([]int, size)
		for i := range size {
			members[strconv.Itoa(i)] = storedOffsets{}
		}
		for partition := range int32(count) {
			if random.IntN(5) > 0 {
				i := random.IntN(size)
				members[strconv.Itoa(random.IntN(size))][partition] = 3 // an earlier owner
				owner[partition], members[strconv.Itoa(i)][partition] = strconv.Itoa(i), 9
				owned[i]++
			}
		}
		for id, c := range members {
			members[id] = decodeStoredOffsets(c.encode())
		}
		most, spare := 0, count%size
		for _, n := range owned {
			if most += min(n, count/size); n > count/size && spare > 0 {
				most, spare = most+1, spare-1
			}
		}
		var assigned []int64
		kept, shares := 0, assignPartitions(int32(count), members)
		for id, share := range shares {
			if len(share) < count/size || len(share) > count/size+1 {
				t.Fatalf("seed %d: uneven shares %v", seed, shares)
			}
			for _, partition := range share {
				if assigned = append(assigned, int64(partition)); owner[partition] == id {
					kept++
				}
			}
		}
		if kept != most || len(shares) != size || !slices.Equal(sorted(assigned), Span(0, int64(count))) {
			t.Fatalf("seed %d: shares %v of %d partitions leave %d in place, want %d", seed, shares, count, kept, most)
		}
	}
}

func TestAStaticMemberComesBackWithNoRebalanceAndStillLeaves(t *testing.T) {
	k := NewTopic(t, 2)
	source := groupOf(k)
	source.ClientID = "learner-7"
	a, b := newServer(t, plainTable), newServer(t, plainTable)
	a.options.HasDataDir, b.options.HasDataDir = true, true
	a.start(source).awaitOffsets(0, 0) // it is the leader
	awaitShares(t, 2, 0, a, b.start(source))
	before := k.Fake.GroupInfo(source.Group)

	killed := k.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.LeaveGroup}, TopLevel: true, Count: -1})
	a.stop()
	killed.Remove()
	awaitShares(t, 2, 0, a.start(source), b)
	if after := k.Fake.GroupInfo(source.Group); after.Epoch != before.Epoch || after.Members[0].ClientID != source.ClientID {
		t.Errorf("the group was %+v and is %+v, want the same generation", before, after)
	}
	k.Grow(4)
	awaitShares(t, 4, 0, a, b)
	a.stop()
	if left := k.Fake.GroupInfo(source.Group).Members; len(left) != 1 {
		t.Errorf("the members are %+v, want one", left)
	}
}
