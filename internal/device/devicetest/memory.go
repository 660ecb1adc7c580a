package devicetest

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// absurd is more memory than any machine has.
const absurd = 1 << 50

// RunLimit checks that dev, which holds nothing yet, keeps to its limit of that many bytes: a few MiB will do.
func RunLimit(t *testing.T, dev device.Device, limit int) {
	r := newRig(t, dev, 1)
	refuse := func(size int) {
		t.Helper()
		_, err := dev.Reserve(size)
		if !errors.Is(err, fault.OutOfSpace) {
			t.Fatalf("reserving %d bytes gave %v, want out_of_space", size, err)
		}
		for _, figure := range []int{size, limit} {
			if !strings.Contains(err.Error(), strconv.Itoa(figure)) {
				t.Errorf("%q does not name %d bytes", err, figure)
			}
		}
	}
	refuse(limit + 1)
	refuse(absurd)

	half, err := dev.Reserve(limit / 2)
	r.must(err)
	refuse(limit - limit/2 + 1)
	dev.Free(half)

	r.reserve(limit)
	refuse(1)
	r.alloc(limit) // scratch memory is not counted
	r.must(dev.Err())
}

func nameTellsWhereSpansAre(r *rig) {
	name := r.dev.Name()
	if !regexp.MustCompile(`^(cpu|disk|cuda:\d+)$`).MatchString(name) {
		r.Fatalf("the name is %q", name)
	}
	for _, span := range []device.Span{r.reserve(24), r.alloc(24), r.upload(r.noise(24))} {
		onHost := span.GPU == nil && len(span.Host) == 24
		onGPU := span.GPU == r.dev && span.Host == nil && span.Address != 0
		if span.Size != 24 || onGPU != device.IsGPU(r.dev) || onHost == onGPU {
			r.Errorf("%s gave the span %+v for 24 bytes", name, span)
		}
	}
}

func reserveIsZeroedAndAligned(r *rig) {
	for _, size := range []int{0, 1, 8, 63, 4096, 4097, 2<<20 + 1} {
		for range 2 { // the second round may be given what the first has dirtied
			span, err := r.dev.Reserve(size)
			r.must(err)
			if size > 0 && span.Start()%64 != 0 {
				r.Errorf("%d bytes are reserved at %#x", size, span.Start())
			}
			r.same("a new reservation", r.read(span), make([]byte, size))
			r.copy(span, r.upload(r.noise(size)))
			r.reopen()
			r.dev.Free(span)
		}
	}
}

// reservationsOutliveStreams also shows that Close waits: nothing else does between the write and the read.
func reservationsOutliveStreams(r *rig) {
	spans, contents := make([]device.Span, 8), make([][]byte, 8)
	for i := range spans {
		contents[i] = r.noise(1 + 700*i)
		spans[i] = r.reserve(len(contents[i]))
		r.copy(spans[i], r.upload(contents[i]))
	}
	other := newRig(r.T, r.dev, 2)
	r.closeStream()
	for i, span := range spans {
		r.same("a reservation", other.read(span), contents[i])
	}
}

func scratchIsAlignedAndDisjoint(r *rig) {
	for range 3 { // later streams reuse the memory of earlier ones
		spans, contents := make([]device.Span, 60), make([][]byte, 60)
		for i := range spans {
			size := r.random.IntN(pick(r, 2, 20, 200, 5000, 70_000))
			if i == 30 {
				size = 1<<20 + r.random.IntN(1<<20)
			}
			spans[i], contents[i] = r.alloc(size), r.noise(size)
			if size > 0 && spans[i].Start()%16 != 0 {
				r.Errorf("%d bytes are allocated at %#x", size, spans[i].Start())
			}
			r.copy(spans[i], r.upload(contents[i]))
		}
		for i, span := range spans {
			r.same("scratch memory", r.read(span), contents[i])
		}
		r.reopen()
	}
}

func refusalLeavesStreamUsable(r *rig) {
	data := r.noise(100)
	span := r.alloc(len(data))
	r.copy(span, r.upload(data))
	if _, err := r.dev.Reserve(absurd); !errors.Is(err, fault.OutOfSpace) {
		r.Errorf("an absurd Reserve gave %v, want out_of_space", err)
	}
	if _, err := r.stream.Alloc(absurd); !errors.Is(err, fault.OutOfSpace) {
		r.Errorf("an absurd Alloc gave %v, want out_of_space", err)
	}
	after := r.alloc(len(data))
	r.copy(after, span)
	r.same("work around a refusal", r.read(after), data)
}

// transfersKeepBytes reads every download only at the end, since each must last until Close.
func transfersKeepBytes(r *rig) {
	var got, want [][]byte
	for _, size := range []int{1, 3, 16, 1000, 65_537, 5<<20 + 3, 40} {
		data := r.noise(size + 8)
		for _, offset := range []int{0, 1, 2, 4, 8} {
			if size > 1<<20 && offset > 1 {
				break
			}
			uploaded, err := r.stream.Upload(data[offset : offset+size])
			r.must(err)
			whole, err := r.stream.Download(uploaded)
			r.must(err)
			part, err := r.stream.Download(r.upload(data).Slice(offset, offset+size))
			r.must(err)
			if alignment := uint64(offset | 8); device.HostSpan(part).Start()%(alignment&-alignment) != 0 {
				r.Errorf("a download from offset %d is at %p", offset, part)
			}
			got, want = append(got, whole, part), append(want, data[offset:offset+size], data[offset:offset+size])
		}
		r.must(r.stream.Wait())
	}
	for i := range got {
		r.same("a download", got[i], want[i])
	}
}

func onlyHostSharesMemory(r *rig) {
	for _, size := range []int{8, 3 << 20} {
		data := r.noise(size)
		source := alignedCopy(data)
		span, err := r.stream.Upload(source)
		r.must(err)
		if device.IsGPU(r.dev) {
			clear(source)
			r.same("an upload whose source has changed", r.read(span), data)
			continue
		}
		back, err := r.stream.Download(span)
		r.must(err)
		if &span.Host[0] != &source[0] || &back[0] != &source[0] {
			r.Error("the host copied in Upload or Download")
		}
	}
}
