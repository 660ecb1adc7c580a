package store

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

func stored(set *effect.Set, position int64) []byte {
	r := encode(set)
	defer r.release()
	return slices.Concat(r.at(position)...)
}

func aligned(data []byte) []byte {
	into := elem.Bytes(make([]uint64, len(data)/8+1))
	return into[:copy(into, data)]
}

func few[T any](item func(*rapid.T) T) *rapid.Generator[[]T] {
	return rapid.SliceOfN(rapid.Custom(item), 0, 3)
}

func anyBlob(t *rapid.T) []byte {
	repeats := rapid.SampledFrom([]int{1, 1, largestCopied + 1}).Draw(t, "repeats")
	return bytes.Repeat(rapid.SliceOfN(rapid.Byte(), 0, 9).Draw(t, "bytes"), repeats)
}

func anyText(t *rapid.T) string { return rapid.String().Draw(t, "text") }

func anyWrite(t *rapid.T) effect.Write {
	slots := rapid.SliceOf(rapid.Int32Range(-1, 4)).Draw(t, "slots")
	if rapid.Bool().Draw(t, "consecutive") {
		first := rapid.SampledFrom([]int32{-1, 0, 7, math.MaxInt32 - 2}).Draw(t, "first")
		wrap := rapid.IntRange(1, 9).Draw(t, "wrap")
		for i := range slots {
			slots[i] = max(-1, first+int32(i%wrap)) // past the last slot, they are skipped
		}
	}
	column := func(t *rapid.T) effect.Column { return effect.Column{Name: anyText(t), Data: anyBlob(t)} }
	return effect.Write{Slots: slots, Columns: few(column).Draw(t, "columns")}
}

func anySet(t *rapid.T) *effect.Set {
	return &effect.Set{
		Definitions: few(func(t *rapid.T) effect.Definition {
			return effect.Definition{Kind: anyText(t), Name: anyText(t), Epoch: anyText(t), JSON: anyBlob(t)}
		}).Draw(t, "definitions"),
		Changes: few(func(t *rapid.T) effect.Change {
			counters := rapid.SliceOf(rapid.Uint64()).Draw(t, "counters")
			return effect.Change{Epoch: anyText(t), Counters: counters, Writes: few(anyWrite).Draw(t, "writes")}
		}).Draw(t, "changes"),
		Marks: few(func(t *rapid.T) effect.Mark {
			return effect.Mark{Key: anyText(t), Value: anyBlob(t)}
		}).Draw(t, "marks"),
	}
}

func TestEverySetReadsBackAsWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := anySet(t)
		data := append(make([]byte, headerSize), stored(want, 1<<40)...)
		f, _ := diskWith(map[string][]byte{"f": data}).Open("f", os.O_RDONLY)
		r := newReader()
		r.open(f, int64(len(data)))
		got, size, err := r.next(1 << 40)
		if err != nil || size != int64(len(data)-headerSize) {
			t.Fatalf("read %d of %d bytes: %v", size, len(data)-headerSize, err)
		}
		if fmt.Sprintf("%x", got) != fmt.Sprintf("%x", want) { // so nil equals empty
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func sampleSet() *effect.Set {
	return &effect.Set{
		Definitions: []effect.Definition{{Kind: "graph", Name: "g"}},
		Changes: []effect.Change{{Epoch: "e", Counters: []uint64{7}, Writes: []effect.Write{
			{Slots: []int32{300, 301, 0}, Columns: []effect.Column{{Name: "x", Data: []byte("abc")}}},
			{Slots: []int32{-1}},
		}}},
		Marks: []effect.Mark{{Key: "k", Value: []byte("v")}},
	}
}

func TestAPayloadHasTheDocumentedBytes(t *testing.T) {
	want := "\x01\x05graph\x01g\x00\x00" + "\x00\x00\x00\x00\x00" +
		"\x01\x01e\x01\x07\x00\x00\x00\x00\x00\x00\x00\x02" +
		"\x02\xac\x02\x02\x00\x01\x01\x01x\x03" + "\x00" + "abc" +
		"\x00\x04" + "\x00\x00\x00" + "\xff\xff\xff\xff\x00" +
		"\x01\x01k\x01" + "\x00\x00\x00\x00\x00\x00\x00" + "v"
	if got := stored(sampleSet(), 0)[recordHeaderSize:]; string(got) != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestRunsOfSlotsTakeAFewBytesEach(t *testing.T) {
	const runs, length = 100, 1000
	var slots []int32
	for run := range int32(runs) {
		for i := range int32(length) {
			if slots = append(slots, (runs-run)*2*length+i); run%10 == 3 {
				slots[len(slots)-1] = -1
			}
		}
	}
	write := effect.Write{Slots: slots, Columns: []effect.Column{{Name: "text", Data: make([]byte, len(slots))}}}
	payload := stored(&effect.Set{Changes: []effect.Change{{Writes: []effect.Write{write}}}}, 0)[recordHeaderSize:]
	if extra := len(payload) - len(slots); extra > 8*runs {
		t.Errorf("%d runs of slots take %d bytes", runs, extra)
	}
	if set, ok := decode(aligned(payload)); !ok || !slices.Equal(set.Changes[0].Writes[0].Slots, slots) {
		t.Error("the slots do not read back")
	}
}

// Each payload has one write, with these slots and a column of 64 bytes.
func TestRangesCannotNameMoreSlotsThanAPayloadHasBytes(t *testing.T) {
	for slots, valid := range map[string]bool{
		"\x03\x00\x10\x20\x10\xff\xff\xff\xff\x0f\x20": true,
		"\x03\x00\x40\x00\x40\x00\x40":                 false, // each would fit alone
		"\x01\xff\xff\xff\xff\x0f\xff\x7f":             false, // too many are skipped
		"\x01\xff\xff\xff\xff\x07\x02":                 false, // past the last slot
		"\xff\xff\xff\xff\x07\x00\x01":                 false, // 2^31 ranges
	} {
		payload := []byte("\x00\x01\x00\x00\x01" + slots + "\x01\x00\x40")
		payload = append(payload, make([]byte, padding(len(payload))+64+1)...)
		if _, ok := decode(aligned(payload)); ok != valid {
			t.Errorf("the slots %q: accepted is %v", slots, ok)
		}
	}
}

func TestAPayloadOfTheWrongLengthIsRefused(t *testing.T) {
	payload := stored(sampleSet(), 0)[recordHeaderSize:]
	for length := range len(payload) + 2 {
		if _, ok := decode(aligned(append(payload, 0)[:length])); ok != (length == len(payload)) {
			t.Errorf("%d of %d bytes: accepted is %v", length, len(payload), ok)
		}
	}
}

func FuzzWhatDecodesEncodesTheSame(f *testing.F) {
	f.Add(stored(sampleSet(), 0)[recordHeaderSize:])
	f.Add([]byte("\x00\x01\x00\x00\x01\x01\x00\xff\xff\xff\xff\x07\x00\x00")) // a range of 2^31 slots
	f.Fuzz(func(t *testing.T, payload []byte) {
		set, ok := decode(aligned(payload))
		if !ok {
			return
		}
		again, ok := decode(aligned(stored(set, 0)[recordHeaderSize:]))
		if !ok || fmt.Sprintf("%x", again) != fmt.Sprintf("%x", set) {
			t.Fatalf("%v became %v", set, again)
		}
	})
}

// batch returns the effects of appending rows of width bytes.
func batch(rows, width int) *effect.Set {
	slots := make([]int32, rows)
	for i := range slots {
		slots[i] = int32(i)
	}
	data := bytes.Repeat([]byte{0x5a}, rows*width)
	columns := []effect.Column{{Name: "obs", Data: data[:len(data)/2]}, {Name: "next_obs", Data: data[len(data)/2:]}}
	return &effect.Set{Changes: []effect.Change{
		{Epoch: "0123456789abcdef", Counters: make([]uint64, 6), Writes: []effect.Write{{Slots: slots, Columns: columns}}},
	}}
}

func TestEncodingALargeBatchCopiesNothingLarge(t *testing.T) {
	set := batch(100_000, 64)
	slices.Reverse(set.Changes[0].Writes[0].Slots)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	r := encode(set)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; r.size < 6_800_000 || allocated > 64<<10 {
		t.Errorf("a record of %d bytes allocated %d", r.size, allocated)
	}
}
