//go:build cuda

package gpu

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/gpu/internal/sim"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// These tests make the mistakes that the simulated driver exists to catch.

const (
	poison  = 0xdb
	rawSize = 4096
)

// raw is a stream with the context current, a device allocation and a pinned one.
type raw struct {
	testing.TB
	*stream
	handle cu.Stream
	memory cu.DevicePtr
	host   block
}

func newRaw(t testing.TB) raw {
	r := raw{TB: t}
	dev, err := Open(0, 0)
	r.want(err, nil)
	c := dev.(*card)
	r.stream, err = c.openStream()
	r.want(err, nil)
	r.handle = c.queue.handle
	memory, err := c.allocateDevice(rawSize)
	r.want(err, nil)
	r.memory = cu.DevicePtr(memory.address)
	r.host, err = c.allocatePinned(rawSize)
	r.want(err, nil)
	runtime.LockOSThread()
	t.Cleanup(func() {
		runtime.UnlockOSThread()
		r.Close()
		c.releaseDevice(memory)
		c.releasePinned(r.host)
		r.want(c.Close(), nil)
	})
	r.want(cu.SetCurrentContext(c.context), nil)
	return r
}

func simulated(t *testing.T) raw {
	sim.Require(t)
	return newRaw(t)
}

func (r raw) want(got, want error) {
	r.Helper()
	if !errors.Is(got, want) {
		r.Fatalf("got %v, want %v", got, want)
	}
}

func (r raw) download(size int64) error {
	return cu.MemcpyDtoHAsync(r.host.pointer(), r.memory, size, r.handle)
}

func (r raw) wantHost(value byte) {
	r.Helper()
	if bytes.Count(r.host.host, []byte{value}) != rawSize {
		r.Fatalf("pinned memory starts with % x, want all %x", r.host.host[:8], value)
	}
}

// gatherOne launches a gather of one unit, with none of the checks of Gather.
func (r raw) gatherOne(unit, ring, batch uint64) {
	table := elem.Bytes([]column{{ring: ring, batch: batch, slots: uint64(elem.Size[column]()), unitSize: uint8(unit), unitsPerRow: 1, units: 1}})
	r.want(r.setDescriptors(append(table, 0, 0, 0, 0)), nil)
	r.want(r.launch(r.card.kernels.gather, 1, r.descriptors.address, 1, 1), nil)
}

func TestSimulatorNeedsTheRightContext(t *testing.T) {
	r := simulated(t)
	r.want(cu.SetCurrentContext(cu.CUContext{}), nil)
	r.want(r.download(1), cu.InvalidContext)

	other, err := Open(1, 0)
	r.want(err, nil)
	r.want(cu.SetCurrentContext(other.(*card).context), nil)
	r.want(r.download(1), cu.InvalidValue)
	r.want(r.handle.Synchronize(), cu.InvalidHandle)
	r.want(other.Close(), nil)
	r.want(r.download(1), cu.ContextIsDestroyed)
}

func TestSimulatorFaultsWhenTheHostTouchesDeviceMemory(t *testing.T) {
	r := simulated(t)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() == nil {
			t.Error("no fault")
		}
	}()
	t.Log(**(**byte)(unsafe.Pointer(&r.memory)))
}

func TestSimulatorPoisonsNewMemory(t *testing.T) {
	r := simulated(t)
	r.wantHost(poison)
	r.want(r.download(rawSize), nil)
	clear(r.host.host)
	r.want(r.handle.Synchronize(), nil)
	r.wantHost(poison)
}

func TestSimulatorRunsNothingUntilItsStreamIsWaitedFor(t *testing.T) {
	r := simulated(t)
	r.want(cu.MemcpyHtoDAsync(r.memory, r.host.pointer(), rawSize, r.handle), nil)
	copy(r.host.host, bytes.Repeat([]byte{7}, rawSize)) // too early: the copy has not read it yet
	r.want(r.handle.Synchronize(), nil)

	r.want(r.download(rawSize), nil)
	other, err := cu.MakeStream(cu.NonBlocking)
	r.want(err, nil)
	r.want(other.Synchronize(), nil)
	r.want(other.Destroy(), nil)
	r.wantHost(poison)
	handle := r.handle
	r.want(handle.Destroy(), cu.IllegalState)
	r.want(r.handle.Synchronize(), nil)
	r.wantHost(7)
}

func TestSimulatorRefusesBadCopies(t *testing.T) {
	r := simulated(t)
	heap := unsafe.Pointer(new([64]byte))
	r.want(cu.MemcpyHtoDAsync(r.memory, heap, 64, r.handle), cu.InvalidValue)
	r.want(cu.MemcpyDtoHAsync(heap, r.memory, 64, r.handle), cu.InvalidValue)
	r.want(cu.MemcpyHtoDAsync(r.memory, r.host.slice(1, 2).pointer(), rawSize, r.handle), cu.InvalidValue)
	r.want(cu.MemcpyHtoDAsync(r.memory+1, r.host.pointer(), rawSize, r.handle), cu.InvalidValue)
	r.want(cu.MemcpyHtoDAsync(r.memory, r.host.pointer(), 1, cu.NoStream), cu.InvalidHandle)
	r.want(cu.MemFree(r.memory+256), cu.InvalidValue)
}

func TestSimulatorFaultsOnABadAccessInAKernel(t *testing.T) {
	for name, c := range map[string]struct {
		unit, ring, batch int
		want              error
	}{
		"the first and last bytes": {1, 0, rawSize - 1, nil},
		"a read before":            {1, -1, 0, cu.IllegalAddress},
		"a write after":            {1, 0, rawSize, cu.IllegalAddress},
		"an aligned vector":        {16, 16, 32, nil},
		"a misaligned read":        {16, 8, 32, cu.MisalignedAddress},
		"a misaligned write":       {4, 0, 34, cu.MisalignedAddress},
	} {
		t.Run(name, func(t *testing.T) {
			r := simulated(t)
			r.gatherOne(uint64(c.unit), uint64(r.memory)+uint64(c.ring), uint64(r.memory)+uint64(c.batch))
			r.want(r.handle.Synchronize(), c.want)
			_, _, err := cu.MemInfo()
			r.want(err, c.want)
			if err := r.Wait(); (err == nil) != (c.want == nil) || !errors.Is(err, r.card.Err()) {
				t.Errorf("Wait gave %v, and the device's fault is %v", err, r.card.Err())
			}
		})
	}
}

func TestSimulatorFaultsOnMemoryFreedBeforeTheWait(t *testing.T) {
	r := simulated(t)
	freed, err := cu.MemAlloc(16)
	r.want(err, nil)
	r.gatherOne(16, uint64(freed), uint64(r.memory))
	r.want(cu.MemFree(freed), nil)
	r.want(r.handle.Synchronize(), cu.IllegalAddress)
}

func TestSimulatorLetsEitherOfTwoWritersWin(t *testing.T) {
	r := simulated(t)
	ring, winners := r.card.span(uint64(r.memory), 1), map[byte]int{}
	for range 64 {
		batch, err := r.Upload([]byte{1, 2})
		r.want(err, nil)
		r.want(r.Scatter([]device.Column{{Ring: ring, Width: 1, Slots: []int32{0, 0}, Batch: batch}}), nil)
		got, err := r.Download(ring)
		r.want(err, nil)
		r.want(r.Wait(), nil)
		winners[got[0]]++
	}
	if winners[1] == 0 || winners[2] == 0 {
		t.Errorf("wins: %v", winners)
	}
}

func TestSimulatorRefusesBadLaunchSizes(t *testing.T) {
	r := simulated(t)
	zero := unsafe.Pointer(new(uint64))
	for _, size := range [][2]int{{0, 32}, {1 << 31, 32}, {1, 0}, {1, 1025}} {
		err := r.card.kernels.gather.function.Launch(size[0], 1, 1, size[1], 1, 1, 0, r.handle, []unsafe.Pointer{zero, zero, zero})
		r.want(err, cu.InvalidValue)
	}
}

func TestSimulatorChecksKernelsAgainstThePTX(t *testing.T) {
	r := simulated(t)
	for _, c := range []struct {
		old, edited string
		want        error
	}{
		{".entry gather(", ".entry collect(", cu.NotFound},
		{".param .u64 gather_param_0,", "", cu.InvalidPtx},
		{".param .u64 gather_param_0", ".param .u32 gather_param_0", cu.InvalidPtx},
	} {
		module, err := cu.LoadData(strings.Replace(ptx, c.old, c.edited, 1))
		r.want(err, nil)
		_, err = module.Function("gather")
		r.want(module.Unload(), nil)
		r.want(err, c.want)
	}
	defer func() {
		if recover() == nil {
			t.Error("a launch with too few arguments went ahead")
		}
	}()
	r.want(r.launch(r.card.kernels.gather, 1, 0, 0), nil)
}

func TestSimulatorEndsAProcessThatLeaks(t *testing.T) {
	sim.Require(t)
	leaks := map[string]func() error{
		"1 device allocations": func() error { _, err := cu.MemAlloc(1); return err },
		"1 pinned allocations": func() error { _, err := memHostAlloc(1); return err },
		"1 streams":            func() error { _, err := cu.MakeStream(cu.NonBlocking); return err },
		"1 modules":            func() error { _, err := cu.LoadData(ptx); return err },
	}
	if leak := leaks[os.Getenv("CUDASIM_TEST_LEAK")]; leak != nil {
		newRaw(t).want(leak(), nil)
		return
	}
	for name := range leaks {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "CUDASIM_TEST_LEAK="+name)
		if output, err := child.CombinedOutput(); err == nil || !strings.Contains(string(output), name) {
			t.Errorf("leaking %s gave %v: %s", name, err, output)
		}
	}
}
