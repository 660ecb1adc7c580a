//go:build cuda

package gpu

import (
	"debug/elf"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/gpu/internal/sim"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

// The refusals to open a GPU each need a new process, so cmd/replayring tests them.

func TestTheProgramNeitherNeedsNorExportsTheDriver(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	program, err := elf.Open(self)
	if err != nil {
		t.Fatal(err)
	}
	defer program.Close()
	libraries, librariesErr := program.ImportedLibraries()
	symbols, symbolsErr := program.DynamicSymbols()
	if err := errors.Join(librariesErr, symbolsErr); err != nil {
		t.Fatal(err)
	}
	if needed := strings.Join(libraries, " "); !strings.Contains(needed, "libc") || strings.Contains(needed, "libcuda") {
		t.Errorf("the program needs %s", needed)
	}
	for _, symbol := range symbols {
		if slices.Contains([]string{"cuInit", "cuMemAlloc_v2", "cuLaunchKernel"}, symbol.Name) {
			t.Errorf("%s is a dynamic symbol", symbol.Name)
		}
	}
}

func TestAFunctionThatTheDriverLacksIsAnError(t *testing.T) {
	simulated(t)
	if _, err := cu.MemAllocManaged(8, cu.AttachGlobal); !errors.Is(err, cu.NotFound) {
		t.Errorf("got %v, want %v", err, cu.NotFound)
	}
}

func TestWaitsDoNotSpin(t *testing.T) {
	want := func(flags cu.ContextFlags, dev interface{ Close() error }, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		got, active, err := cu.Device(0).PrimaryCtxState()
		if err = errors.Join(err, dev.Close()); err != nil || got&cu.SchedMask != flags || active == 0 {
			t.Errorf("the context has the flags %#x, want %#x; active: %d; error: %v", got, flags, active, err)
		}
	}
	dev, err := Open(0, 0)
	want(cu.SchedBlockingSync, dev, err)
	dev, err = OpenWaiting(0, 0, Yield)
	want(cu.SchedYield, dev, err)
}

func TestAFaultHasTheDriversNameForIt(t *testing.T) {
	sim.Require(t)
	const unknownToGorgonia, unknownToAll = 46, 12345
	for failure, name := range map[sim.Failure]string{
		sim.Crash:         "CUDA_ERROR_ILLEGAL_ADDRESS",
		unknownToGorgonia: "CUDA_ERROR_DEVICE_UNAVAILABLE",
		unknownToAll:      "CUDA error 12345, which the driver cannot name",
	} {
		dev, err := Open(0, 0)
		if err != nil {
			t.Fatal(err)
		}
		sim.Fail(2, failure) // the first call sets the context
		if _, err := dev.(*card).allocatePinned(8); err == nil || !strings.HasSuffix(err.Error(), name) {
			t.Errorf("got %v, want %s", err, name)
		}
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	}
}

// A card that is short of memory must not be taken for one that computes wrongly.
func TestSelfCheckReportsALackOfMemoryAsThat(t *testing.T) {
	sim.Require(t)
	defer sim.Fail(0, 0)
	refusals := 0
	for nth, reached := 1, true; reached; nth++ {
		dev, err := Open(0, 0)
		if err != nil {
			t.Fatal(err)
		}
		before := sim.Count().Calls
		sim.Fail(nth, sim.OutOfMemory)
		err = device.SelfCheck(dev, host.New(0))
		reached = sim.Count().Calls-before >= nth
		sim.Fail(0, 0)
		if errors.Is(err, fault.OutOfSpace) {
			refusals++
		} else if err != nil && !errors.Is(err, dev.Err()) {
			t.Errorf("a lack of memory at call %d gave %v", nth, err)
		}
		if err := dev.Close(); err != nil {
			t.Fatal(err)
		}
	}
	if refusals < 10 {
		t.Errorf("only %d calls were refused", refusals)
	}
}
