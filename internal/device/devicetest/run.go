package devicetest

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Run checks dev against the contract of package device, with fixed seeds. It needs about 250 MiB.
// With REPLAYRING_TEST_LARGE set in the environment it also checks offsets past 4 GiB, which takes that much.
// RunLimit checks the one promise that needs a device of its own.
func Run(t *testing.T, dev device.Device) {
	for _, promise := range []struct {
		name  string
		check func(*rig)
	}{
		{"NameTellsWhereSpansAre", nameTellsWhereSpansAre},
		{"ReserveIsZeroedAndAligned", reserveIsZeroedAndAligned},
		{"ReservationsOutliveStreams", reservationsOutliveStreams},
		{"ScratchIsAlignedAndDisjoint", scratchIsAlignedAndDisjoint},
		{"RefusalLeavesStreamUsable", refusalLeavesStreamUsable},
		{"TransfersKeepBytes", transfersKeepBytes},
		{"OnlyHostSharesMemory", onlyHostSharesMemory},
		{"WorkRunsInOrder", workRunsInOrder},
		{"StreamsShareOneOrder", streamsShareOneOrder},
		{"ArgumentsAreNotKept", argumentsAreNotKept},
		{"EmptyWorkIsValid", emptyWorkIsValid},
		{"StreamsRunConcurrently", streamsRunConcurrently},
		{"MovesEveryWidth", movesEveryWidth},
		{"MovesRandomLayouts", movesRandomLayouts},
		{"MovesTables", movesTables},
		{"MovesManyGroups", movesManyGroups},
		{"MovesHugeRow", movesHugeRow},
		{"GathersOverlappingColumns", gathersOverlappingColumns},
		{"GathersStacks", gathersStacks},
		{"MovesPast4GiB", movesPast4GiB},
		{"MovesFromHostMemory", movesFromHostMemory},
		{"ScattersPickedRows", scattersPickedRows},
		{"ScattersBools", scattersBools},
		{"MovesRandomExtents", movesRandomExtents},
		{"MovesManyExtents", movesManyExtents},
		{"MovesExtentsFromHostMemory", movesExtentsFromHostMemory},
		{"DrawMatchesModel", drawMatchesModel},
		{"DrawReachesEverySlot", drawReachesEverySlot},
		{"DrawFollowsLinks", drawFollowsLinks},
		{"MatchFindsFirstEqualFrames", matchFindsFirstEqualFrames},
		{"TransposeSwapsTheMiddleAxes", transposeSwapsTheMiddleAxes},
		{"ConvertRefusesWhatDoesNotSurvive", convertRefusesWhatDoesNotSurvive},
		{"ConvertTakesManyArraysAndAnyBool", convertTakesManyArraysAndAnyBool},
		{"DiscountMatchesModel", discountMatchesModel},
		{"MapMatchesModel", mapMatchesModel},
		{"MapGivesKnownValues", mapGivesKnownValues},
		{"CastMatchesModel", castMatchesModel},
		{"MapBroadcasts", mapBroadcasts},
		{"ReduceMatchesModel", reduceMatchesModel},
		{"ReduceKeepsFirstExtremeAndNaN", reduceKeepsFirstExtremeAndNaN},
		{"SumsAccumulateInFloat64", sumsAccumulateInFloat64},
		{"MatMulMatchesModel", matMulMatchesModel},
		{"MatMulKeepsDeadline", matMulKeepsDeadline},
	} {
		t.Run(promise.name, func(t *testing.T) {
			promise.check(newRig(t, dev, 1))
			if err := dev.Err(); err != nil {
				t.Fatalf("the device reports a fault: %v", err)
			}
		})
	}
}

// rig is a test, an open stream and a seeded source of data. Its methods fail the test on any error.
type rig struct {
	*testing.T
	dev    device.Device
	stream device.Stream
	random *rand.Rand
}

func newRig(t *testing.T, dev device.Device, seed uint64) *rig {
	r := &rig{T: t, dev: dev, random: rand.New(rand.NewPCG(seed, 0))}
	r.reopen()
	t.Cleanup(r.closeStream)
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) closeStream() {
	if r.stream != nil {
		r.stream.Close()
		r.stream = nil
	}
}

// reopen swaps the stream for a new one, which frees all scratch memory so far.
func (r *rig) reopen() {
	r.closeStream()
	stream, err := r.dev.Open()
	r.must(err)
	r.stream = stream
}

// reserve returns a span that is freed when the test ends.
func (r *rig) reserve(size int) device.Span {
	span, err := r.dev.Reserve(size)
	r.must(err)
	r.Cleanup(func() {
		r.closeStream()
		r.dev.Free(span)
	})
	return span
}

func (r *rig) alloc(size int) device.Span {
	span, err := r.stream.Alloc(size)
	r.must(err)
	return span
}

// upload returns a span that shares nothing with data.
func (r *rig) upload(data []byte) device.Span {
	span, err := r.stream.Upload(alignedCopy(data))
	r.must(err)
	return span
}

// read waits, and returns a copy of what span holds.
func (r *rig) read(span device.Span) []byte {
	data, err := r.stream.Download(span)
	r.must(err)
	r.must(r.stream.Wait())
	return bytes.Clone(data)
}

// copy queues a plain copy: a gather of one slot.
func (r *rig) copy(dst, src device.Span) {
	r.must(r.stream.Gather([]device.Column{{Ring: src, Width: src.Size, Slots: []int32{0}, Batch: dst}}))
}

func (r *rig) noise(size int) []byte {
	words := make([]uint64, size/8+1)
	for i := range words {
		words[i] = r.random.Uint64()
	}
	return elem.Bytes(words)[:size]
}

// same fails the test at the first byte that differs.
func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if bytes.Equal(got, want) {
		return
	}
	if len(got) != len(want) {
		r.Fatalf("%s: %d bytes, want %d", what, len(got), len(want))
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	r.Fatalf("%s: byte %d of %d is %#02x, want %#02x", what, i, len(want), got[i], want[i])
}

func pick[T any](r *rig, choices ...T) T { return choices[r.random.IntN(len(choices))] }

func poison(data []byte) {
	if len(data) == 0 {
		return
	}
	data[0] = 0xa5
	for n := 1; n < len(data); n *= 2 {
		copy(data[n:], data[:n])
	}
}

// alignedCopy returns a copy of data that is aligned to 16 bytes.
func alignedCopy(data []byte) []byte {
	room := make([]byte, len(data)+16)
	clone := room[-device.HostSpan(room).Start()%16:][:len(data):len(data)]
	copy(clone, data)
	return clone
}
