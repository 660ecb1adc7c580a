package ingest

import (
	"cmp"
	"maps"
	"slices"

	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/internal/elem"
)

// storedOffsets are a server's positions, by partition. It sends them to the Kafka group's leader when it joins.
type storedOffsets map[int32]int64

func (s *source) storedOffsets() storedOffsets {
	s.mu.Lock()
	defer s.mu.Unlock()
	offsets := storedOffsets{}
	for id, p := range s.partitions {
		p.mu.Lock()
		if p.at.Next != unknown {
			offsets[id] = p.at.Next
		}
		p.mu.Unlock()
	}
	return offsets
}

func (offsets storedOffsets) encode() []byte {
	var numbers []int64
	for _, id := range slices.Sorted(maps.Keys(offsets)) {
		numbers = append(numbers, int64(id), offsets[id])
	}
	return elem.Bytes(numbers)
}

func decodeStoredOffsets(data []byte) storedOffsets {
	offsets := storedOffsets{}
	for numbers := unpack(data); len(numbers) >= 2; numbers = numbers[2:] {
		offsets[int32(numbers[0])] = numbers[1]
	}
	return offsets
}

// assign is the work of the Kafka group's leader. Each member also learns how many partitions were shared out.
func assign(count int32, members map[string][]byte) map[string]broker.Assignment {
	offsets, shares := map[string]storedOffsets{}, map[string]broker.Assignment{}
	for id, userData := range members {
		offsets[id] = decodeStoredOffsets(userData)
	}
	for id, partitions := range assignPartitions(count, offsets) {
		shares[id] = broker.Assignment{Partitions: partitions, UserData: elem.Bytes([]int64{int64(count)})}
	}
	return shares
}

// assignPartitions divides count partitions evenly among the members. As far as that allows, each goes to the member
// that has read furthest in it. Its streams then get no gap, and records that the member took but did not commit to
// the Kafka group are not taken a second time.
func assignPartitions(count int32, members map[string]storedOffsets) map[string][]int32 {
	ids := slices.Sorted(maps.Keys(members))
	shares := map[string][]int32{}
	for _, id := range ids {
		shares[id] = nil
	}
	even, spare := int(count)/len(ids), int(count)%len(ids)
	var unplaced []int32
	for partition := range count {
		holders := furthest(partition, ids, members)
		if len(holders) == 0 {
			unplaced = append(unplaced, partition)
			continue
		}
		id := leastLoaded(holders, shares)
		if held := len(shares[id]); held > even || held == even && spare == 0 {
			unplaced = append(unplaced, partition)
			continue
		} else if held == even {
			spare-- // only that many members may have one more than the even share
		}
		shares[id] = append(shares[id], partition)
	}
	for _, partition := range unplaced {
		id := leastLoaded(ids, shares)
		shares[id] = append(shares[id], partition)
	}
	return shares
}

// furthest returns the members that have the highest stored offset in the partition, if any has one.
func furthest(partition int32, ids []string, members map[string]storedOffsets) (holders []string) {
	best := int64(unknown)
	for _, id := range ids {
		switch offset, claimed := members[id][partition]; {
		case claimed && offset > best:
			best, holders = offset, []string{id}
		case claimed && offset == best:
			holders = append(holders, id)
		}
	}
	return holders
}

func leastLoaded(ids []string, shares map[string][]int32) string {
	return slices.MinFunc(ids, func(a, b string) int { return cmp.Compare(len(shares[a]), len(shares[b])) })
}
