package host

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

func TestRefusalNamesSizesReadably(t *testing.T) {
	dev := New(512 << 20)
	held := must(dev.Reserve(1 << 20))
	defer dev.Free(held)
	const want = "needs 3221225472 bytes (3.0 GiB) of host memory, but the limit is 536870912 bytes (512 MiB), " +
		"and 1048576 bytes (1.0 MiB) of that is in use"
	if _, err := dev.Reserve(3 << 30); err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestSystemRefusalGivesLimitBack(t *testing.T) {
	dev := New(math.MaxInt)
	if _, err := dev.Reserve(math.MaxInt); !errors.Is(err, fault.OutOfSpace) {
		t.Fatalf("got %v, want out_of_space", err)
	}
	dev.Free(must(dev.Reserve(1)))
}

func TestCloseReportsUnfreedSpans(t *testing.T) {
	dev := New(0)
	span := must(dev.Reserve(100))
	if err := dev.Close(); err == nil || !strings.Contains(err.Error(), "100 bytes") {
		t.Errorf("got %v, want an error that names 100 bytes", err)
	}
	dev.Free(span)
}

func TestScratchOfAnySizeStartsOnCacheLine(t *testing.T) {
	s := must(New(0).Open())
	defer s.Close()
	for _, size := range []int{64, 100, sharedChunk / 2, sharedChunk/2 + 1, sharedChunk, 1<<20 + 1, maxPooled + 1} {
		must(s.Alloc(3))
		data := must(s.Alloc(size)).Host
		if len(data) != size || uintptr(start(data))%cacheLine != 0 {
			t.Fatalf("asked for %d bytes, got %d at %p", size, len(data), data)
		}
		data[size-1] = 1
	}
}

func TestEachSizeClassHasOneSizeAndWastesLittle(t *testing.T) {
	sizes := map[int]int{}
	for size := sharedChunk / 2; size <= maxPooled; size += 4096 {
		for _, size := range []int{size, size + 1} {
			class, rounded := sizeClass(size)
			again, _ := sizeClass(rounded)
			if seen, ok := sizes[class]; (ok && seen != rounded) || again != class || class >= len(chunkPools) {
				t.Fatalf("%d bytes have class %d, of %d bytes, and those have class %d", size, class, rounded, again)
			}
			if sizes[class] = rounded; rounded < size || rounded-size > rounded/5 {
				t.Fatalf("%d bytes are rounded to %d", size, rounded)
			}
		}
	}
}

// The kernels index through raw pointers, so a caller's mistake must stop them first.
func TestMisusePanics(t *testing.T) {
	dev := New(0)
	s, eight := must(dev.Open()), device.HostSpan(make([]byte, 8))
	gather := func(width int, slots ...int32) func() {
		return func() {
			must(0, s.Gather([]device.Column{{Ring: eight, Stride: 4, Width: width, Slots: slots, Batch: eight}}))
		}
	}
	bytes := func(shape ...int) device.Array { return device.Array{DType: tensor.Uint8, Shape: shape, Span: eight} }
	for _, c := range []struct {
		want   string
		misuse func()
	}{
		{"outside its ring", gather(4, 0, 2)},
		{"outside its ring", gather(5, 1)},
		{"larger than its batch", gather(4, 0, 0, 0)},
		{"larger than its span", func() { must(0, s.Map(device.Neg, bytes(9), bytes())) }},
		{"does not broadcast", func() { must(0, s.Map(device.Neg, bytes(8), bytes(3))) }},
		{"does not broadcast", func() { must(0, s.Map(device.Neg, bytes(2), bytes(4))) }},
		{"does not broadcast", func() { must(0, s.Map(device.Neg, bytes(2), bytes(0))) }},
		{"does not take uint8", func() { must(0, s.Map(device.Sqrt, bytes(8), bytes(8))) }},
		{"out of range", func() { must(0, s.Reduce(device.Add, bytes(1, 1), bytes(2, 2, 1))) }},
		{"not reserved", func() { dev.Free(eight) }},
		{"closed twice", func() { s.Close(); s.Close() }},
	} {
		func() {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, c.want) {
					t.Errorf("the panic is %q, want one with %q", got, c.want)
				}
			}()
			c.misuse()
		}()
	}
}
