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
)

// awaitShares waits until the servers hold even shares of the partitions, and have read total offsets between them.
func awaitShares(t *testing.T, partitions int, total int64, servers ...*server) {
	t.Helper()
	var seen []status
	eventually(t, "even shares", func() bool {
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
	k := newTopic(t, 6)
	a, b, c := newServer(t, plainTable), newServer(t, plainTable), newServer(t, plainTable)
	sent := int64(0)
	send := func() {
		for partition := range int32(6) {
			k.send(partition, rows(sent, sent+50)...)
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
			members = append(members, s.start(k.group()))
		}
		send()
		awaitShares(t, 6, sent, members...)
	}
	same(t, sorted(a.held(), b.held(), c.held()), span(0, sent))
}

func TestAGroupReadsNewPartitionsFromTheirStart(t *testing.T) {
	k := newTopic(t, 2)
	k.send(0, row(-1))
	source := k.group()
	source.Start = startLatest
	a, b := newServer(t, plainTable).start(source), newServer(t, plainTable).start(source)
	awaitShares(t, 2, 1, a, b)
	k.grow(4)
	k.send(2, row(0))
	k.send(3, row(1))
	awaitShares(t, 4, 3, a, b)
	same(t, sorted(a.held(), b.held()), span(0, 2))
}

func TestAPausedMemberHandsOnOnlyWhatItTook(t *testing.T) {
	k := newTopic(t, 2)
	k.send(0, rows(0, 10)...)
	k.send(1, rows(10, 20)...)
	full := newServer(t, queueTable).start(k.group())
	full.awaitState(paused, "")
	other := newServer(t, plainTable).start(k.group())
	other.await("one partition", func(got status) bool { return len(got.Partitions) == 1 && got.Partitions[0].Offset == 10 })
	full.stop()
	other.awaitOffsets(10, 10)
	same(t, sorted(full.held(), other.held()), span(0, 20))
}

func TestNothingIsCommittedBeforeItIsDurableAndHeartbeatsGoOn(t *testing.T) {
	k := newTopic(t, 1)
	s := newServer(t, plainTable).start(k.group())
	eventually(t, "the first commit", func() bool { return k.committed() == 0 }, func() any { return s.status() })
	s.journal.syncs.Lock()
	k.send(0, rows(0, 5)...)
	s.awaitOffsets(5)
	beats := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat}, Observe: true, Count: -1})
	err := beats.Wait(patient(t), 10) // as many commits were due
	closed := make(chan error)
	go func() { closed <- s.sources.Close() }()
	err = errors.Join(err, beats.Wait(patient(t), 30))
	early := k.committed()
	s.journal.syncs.Unlock()
	check(<-closed)
	if late := k.committed(); err != nil || early != 0 || late != 5 {
		t.Errorf("heartbeats: %v; committed %d during the sync and %d after it, want 0 and 5", err, early, late)
	}
}

func TestAFailedHandoffIsReportedAndTheStoredOffsetStillCounts(t *testing.T) {
	k := newTopic(t, 1)
	s := newServer(t, plainTable)
	s.options.timing.handoff = 50 * time.Millisecond
	s.start(k.group())
	eventually(t, "the first commit", func() bool { return k.committed() == 0 }, func() any { return s.status() })
	refusing := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.CoordinatorNotAvailable, Count: -1})
	k.send(0, rows(0, 5)...)
	s.awaitOffsets(5)
	if s.sources.Close() == nil {
		t.Error("Close hid the failed handoff")
	}
	refusing.Remove()
	k.send(0, row(5))
	s.start(k.group()).awaitOffsets(6)
	s.wantRows(span(0, 6)...)
	eventually(t, "the commit", func() bool { return k.committed() == 6 }, func() any { return s.status() })
}

func TestAMemberCutOffFromItsCoordinatorStopsReading(t *testing.T) {
	k := newTopic(t, 1)
	s := newServer(t, plainTable)
	s.options.timing.session = time.Second
	s.start(k.group()).awaitOffsets(0)
	cut := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Heartbeat, kmsg.JoinGroup}, Err: kerr.CoordinatorNotAvailable, Count: -1})
	s.await("no partitions", func(got status) bool { return got.State == retrying && len(got.Partitions) == 0 })
	k.send(0, row(0))
	cut.Remove()
	s.awaitOffsets(1)
	s.wantRows(0)
}

func TestTheNextOwnerDropsRepeatsAndKnowsTheLog(t *testing.T) {
	k := newTopic(t, 1)
	for i := range 2 * maxCommittedWriters {
		k.send(0, sequenced(0, strconv.Itoa(i), 4))
	}
	first := newServer(t, plainTable).start(k.group())
	first.awaitOffsets(2 * maxCommittedWriters)
	first.stop()
	k.send(0, sequenced(-1, strconv.Itoa(maxCommittedWriters), 4), sequenced(1, strconv.Itoa(maxCommittedWriters), 5))
	second := newServer(t, plainTable).start(k.group())
	second.awaitOffsets(2*maxCommittedWriters + 2)
	second.wantRows(1)
	second.stop()
	last := second.sources.byName["actors"].partitions[0].offsetToCommit(&committedOffset{position: nowhere})
	if text := last.metadata(); len(text) > 4096 || decodeCommittedOffset(last.Next, text).position != last.position {
		t.Errorf("metadata of %d bytes gives %+v, want %+v", len(text), decodeCommittedOffset(last.Next, text).position, last.position)
	}
}

func TestAMemberDoesNotCommitOldOffsetsToARecreatedTopic(t *testing.T) {
	k, s := recreatedAfterThreeRows(t)
	k.send(0, rows(10, 20)...)
	s.options.timing.commit = time.Hour
	s.start(k.group()).awaitState(failed, "deleted and made again")
	s.stop()
	if got := k.committed(); got != -1 {
		t.Errorf("the group's offset is %d, want none", got)
	}
}

func TestAGroupServesOneTopic(t *testing.T) {
	k := newTopic(t, 1)
	newServer(t, plainTable).start(k.group()).awaitOffsets(0)
	other := k.sibling("-other")
	other.create(1)
	source := k.group()
	source.Topic = other.name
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
		if kept != most || len(shares) != size || !slices.Equal(sorted(assigned), span(0, int64(count))) {
			t.Fatalf("seed %d: shares %v of %d partitions leave %d in place, want %d", seed, shares, count, kept, most)
		}
	}
}

func TestAStaticMemberComesBackWithNoRebalanceAndStillLeaves(t *testing.T) {
	k := newTopic(t, 2)
	source := k.group()
	source.ClientID = "learner-7"
	a, b := newServer(t, plainTable), newServer(t, plainTable)
	a.options.HasDataDir, b.options.HasDataDir = true, true
	a.start(source).awaitOffsets(0, 0) // it is the leader
	awaitShares(t, 2, 0, a, b.start(source))
	before := k.fake.GroupInfo(source.Group)

	killed := k.fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.LeaveGroup}, TopLevel: true, Count: -1})
	a.stop()
	killed.Remove()
	awaitShares(t, 2, 0, a.start(source), b)
	if after := k.fake.GroupInfo(source.Group); after.Epoch != before.Epoch || after.Members[0].ClientID != source.ClientID {
		t.Errorf("the group was %+v and is %+v, want the same generation", before, after)
	}
	k.grow(4)
	awaitShares(t, 4, 0, a, b)
	a.stop()
	if left := k.fake.GroupInfo(source.Group).Members; len(left) != 1 {
		t.Errorf("the members are %+v, want one", left)
	}
}
