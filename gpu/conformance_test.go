//go:build cuda

package gpu_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/replayring/replayring/gpu"
	"github.com/replayring/replayring/gpu/internal/sim"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
)

// The simulated driver looks for leaks when a context is released, so every context must be.
func TestMain(m *testing.M) {
	status := m.Run()
	if sim.Present() && sim.Count().Contexts > 0 {
		fmt.Println("FAIL: a device was not closed")
		status = 1
	}
	os.Exit(status)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, ordinal int, limit int64) device.Device {
	t.Helper()
	dev, err := gpu.Open(ordinal, limit)
	must(t, err)
	t.Cleanup(func() { must(t, dev.Close()) })
	return dev
}

func openStream(t *testing.T, dev device.Device) device.Stream {
	t.Helper()
	s, err := dev.Open()
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

func TestConformance(t *testing.T) { devicetest.Run(t, devicetest.Device(t)) }

func TestLimitCapsReservations(t *testing.T) { devicetest.RunLimit(t, open(t, 0, 3<<20), 3<<20) }

func TestMissingGPUIsNamed(t *testing.T) {
	for _, ordinal := range []int{-1, 1000} {
		_, err := gpu.Open(ordinal, 0)
		if !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), fmt.Sprint("cuda:", ordinal)) {
			t.Errorf("opening GPU %d gave %v", ordinal, err)
		}
	}
}

func TestCloseRefusesWhileInUse(t *testing.T) {
	dev := open(t, 0, 0)
	span, err := dev.Reserve(10)
	must(t, err)
	if dev.Close() == nil {
		t.Error("closed with a span reserved")
	}
	dev.Free(span)
	s, err := dev.Open()
	must(t, err)
	if dev.Close() == nil {
		t.Error("closed with a stream open")
	}
	s.Close()
	must(t, dev.Close())
	if _, err := dev.Open(); !errors.Is(err, fault.Unavailable) {
		t.Errorf("a closed device gave a stream, or the error %v", err)
	}
}

func TestMistakenMoveNeverReachesTheGPU(t *testing.T) {
	dev := open(t, 0, 0)
	s := openStream(t, dev)
	ring, err := s.Alloc(32)
	must(t, err)
	batch, err := s.Alloc(8)
	must(t, err)
	for name, column := range map[string]device.Column{
		"slot past the ring":  {Ring: ring, Stride: 8, Width: 8, Slots: []int32{4}, Batch: batch},
		"slot below -1":       {Ring: ring, Stride: 8, Width: 8, Slots: []int32{-2}, Batch: batch},
		"short batch":         {Ring: ring, Stride: 8, Width: 8, Slots: []int32{0, 1}, Batch: batch},
		"short host batch":    {Ring: ring, Stride: 8, Width: 8, Slots: []int32{0}, Batch: device.HostSpan(make([]byte, 7))},
		"pick past the batch": {Ring: ring, Stride: 8, Width: 8, Slots: []int32{0}, Picks: []int32{1}, Batch: batch},
		"pick below 0":        {Ring: ring, Stride: 8, Width: 8, Slots: []int32{0, 1}, Picks: []int32{0, -1}, Batch: batch},
		"too few picks":       {Ring: ring, Stride: 8, Width: 8, Slots: []int32{0, 1}, Picks: []int32{0}, Batch: batch},
		"host ring":           {Ring: device.HostSpan(make([]byte, 8)), Stride: 8, Width: 8, Slots: []int32{0}, Batch: batch},
	} {
		if err := s.Scatter([]device.Column{column}); !errors.Is(err, fault.Internal) {
			t.Errorf("%s: %v", name, err)
		}
	}
	must(t, s.Wait())
}

func TestMistakenDrawNeverReachesTheGPU(t *testing.T) {
	s := openStream(t, open(t, 0, 0))
	memory, err := s.Alloc(64)
	must(t, err)
	short := memory.Slice(0, 4)
	for name, spoil := range map[string]func(*device.Draw){
		"no rows to draw":      func(d *device.Draw) { d.Count = 0 },
		"more rows than slots": func(d *device.Draw) { d.Count = 5 },
		"start past the ring":  func(d *device.Draw) { d.First = 4 },
		"too many steps":       func(d *device.Draw) { d.Steps = device.MaxSteps + 1 },
		"short ids":            func(d *device.Draw) { d.IDs = short },
		"short links":          func(d *device.Draw) { d.Links = short },
		"short discounts":      func(d *device.Draw) { d.Discounts = short },
		"short ring":           func(d *device.Draw) { d.Columns = []device.Column{{Ring: short, Stride: 4, Width: 4, Batch: memory}} },
		"short batch":          func(d *device.Draw) { d.Lasts = []device.Column{{Ring: memory, Stride: 4, Width: 4, Batch: short}} },
		"short rewards":        func(d *device.Draw) { d.Rewards = device.Column{Ring: short, Stride: 4, Width: 4, Batch: memory} },
	} {
		draw := device.Draw{Rows: 2, Count: 4, Capacity: 4, Transitions: device.Transitions{Steps: 2, Links: memory}}
		spoil(&draw)
		if err := s.Draw(draw); !errors.Is(err, fault.Internal) {
			t.Errorf("%s: %v", name, err)
		}
	}
	must(t, s.Wait())
}
