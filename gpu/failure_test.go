//go:build cuda

package gpu_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/gpu"
	"github.com/replayring/replayring/gpu/internal/sim"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// trial uses every call of the contract while one driver call fails.
type trial struct {
	*testing.T
	dev     device.Device
	stream  device.Stream
	ring    device.Span
	want    []int32 // what the ring holds
	refusal bool    // a call failed and the device went on
	fault   bool    // the device stopped
}

// step makes one call, which sets the ring to after if that is given. A refused call must have changed nothing,
// and must work the second time.
func (r *trial) step(call func() error, after ...int32) {
	r.Helper()
	if r.fault {
		return
	}
	err := call()
	if r.dev != nil && r.dev.Err() != nil {
		r.fault = true
		if !errors.Is(err, r.dev.Err()) {
			r.Fatalf("the call that met the fault %q gave %v", r.dev.Err(), err)
		}
		return
	}
	if err != nil {
		r.refusal = true
		if r.dev != nil && !errors.Is(err, fault.OutOfSpace) {
			r.Fatalf("a refusal of %q", err)
		}
		if r.stream != nil {
			r.checkRing()
		}
		must(r.T, call())
	}
	if after != nil {
		r.want = after
	}
}

func (r *trial) checkRing() {
	r.Helper()
	var got []byte
	r.step(func() (err error) { got, err = r.stream.Download(r.ring); return err })
	r.step(r.stream.Wait)
	if !r.fault && !bytes.Equal(got, elem.Bytes(r.want)) {
		r.Fatalf("the ring holds %v, want %v", elem.View[int32](got), r.want)
	}
}

func (r *trial) run() {
	r.step(func() (err error) { r.dev, err = gpu.Open(0, 0); return err })
	r.step(func() (err error) { r.ring, err = r.dev.Reserve(16); return err }, 0, 0, 0, 0)
	r.step(func() (err error) { r.stream, err = r.dev.Open(); return err })
	if r.stream != nil {
		r.compute()
		r.checkRing()
		r.checkFaultSticks()
		r.stream.Close()
	}
	r.dev.Free(r.ring)
	if err := r.dev.Close(); err != nil || r.dev.Err() != nil {
		r.fault = true
	}
}

func (r *trial) compute() {
	const long = 1_100_000 // more than one piece of an upload, and two passes of a reduction
	var ones device.Span
	r.step(func() (err error) {
		ones, err = r.stream.Upload(elem.Bytes(slices.Repeat([]int32{1}, long)))
		return err
	})
	ints := func(span device.Span, shape ...int) device.Array {
		return device.Array{DType: tensor.Int32, Shape: shape, Span: span}
	}
	s, ring := r.stream, r.ring
	r.step(func() error {
		return s.Scatter([]device.Column{{Ring: ring, Stride: 4, Width: 4, Slots: []int32{3, 0}, Batch: ones}})
	}, 1, 0, 0, 1)
	r.step(func() error {
		return s.Gather([]device.Column{{Ring: ones, Stride: 4, Width: 4, Slots: []int32{-1, 7, 9, -1}, Batch: ring}})
	}, 0, 1, 1, 0)
	r.step(func() error { return s.Scatter([]device.Column{device.Whole(ring, device.HostSpan(make([]byte, 16)))}) }, 0, 0, 0, 0)
	r.step(func() error {
		return s.Convert([]device.Conversion{{Out: ints(ring, 4), In: device.Array{DType: tensor.Uint16, Shape: []int{4}, Span: ones}}}, device.Span{})
	}, 1, 0, 1, 0)
	r.step(func() error { // as a float, the integer 1 is the least above zero, so sums of it are counts
		floats := func(span device.Span, rows int) device.Array {
			return device.Array{DType: tensor.Float32, Shape: []int{rows, 1}, Span: span}
		}
		return s.Discount(floats(ring, 4), floats(ones, 10), []int{1, 3, 6, 10}, 1)
	}, 1, 2, 3, 4)
	r.draw(ones)
	matches := make([]int16, 2)
	r.step(func() error {
		return s.Match(device.Frames{Width: 4, Depth: 2, Stacks: []device.Span{ones}, Previous: []int32{-1}}, matches)
	})
	if !r.fault && !slices.Equal(matches, []int16{device.NoMatch, 0}) {
		r.Fatalf("two equal frames have the matches %v", matches)
	}
	r.step(func() error { return s.Map(device.Add, ints(ring, 2, 2), ints(ones, 2, 1), ints(ones, 2)) }, 2, 2, 2, 2)
	r.step(func() error { return s.Reduce(device.Add, ints(ring, 4, 1), ints(ones, 4, 500, 1)) }, 500, 500, 500, 500)
	r.step(func() error { // three launches
		return s.MatMul(ints(ring, 2, 2), ints(ones, 2, 9000), ints(ones, 9000, 2), time.Now().Add(time.Hour))
	}, 9000, 9000, 9000, 9000)
}

// draw goes by way of scratch memory, since a refused draw may have written some of its outputs.
func (r *trial) draw(ones device.Span) {
	var sums device.Span
	r.step(func() (err error) { sums, err = r.stream.Alloc(16); return err })
	r.step(func() error { // every link leads to slot 1, and every reward is the least float above zero
		column := func(batch device.Span) device.Column {
			return device.Column{Ring: ones, Stride: 4, Width: 4, Batch: batch}
		}
		return r.stream.Draw(device.Draw{Rows: 2, Count: 9, Capacity: 9, Transitions: device.Transitions{
			Steps: 3, Gamma: 1, Links: ones, Lasts: []device.Column{column(sums.Slice(0, 8))}, Rewards: column(sums.Slice(8, 16)), RewardDType: tensor.Float32,
		}})
	})
	r.step(func() error { return r.stream.Gather([]device.Column{device.Whole(sums, r.ring)}) }, 1, 1, 3, 3)
}

func (r *trial) checkFaultSticks() {
	if !r.fault {
		return
	}
	_, reserveErr := r.dev.Reserve(1)
	_, openErr := r.dev.Open()
	_, downloadErr := r.stream.Download(r.ring)
	for _, err := range []error{reserveErr, openErr, downloadErr, r.stream.Wait()} {
		if !errors.Is(err, r.dev.Err()) || !errors.Is(err, fault.Unavailable) {
			r.Errorf("after the fault %q a call gave %v", r.dev.Err(), err)
		}
	}
}

func TestEachDriverCallMayFail(t *testing.T) {
	sim.Require(t)
	defer sim.Fail(0, 0)
	before := sim.Count().Calls
	(&trial{T: t}).run()
	calls := sim.Count().Calls - before

	for name, failure := range map[string]sim.Failure{"no memory": sim.OutOfMemory, "crash": sim.Crash} {
		refusals, faults := 0, 0
		for nth := 1; nth <= calls; nth++ {
			t.Run(fmt.Sprint(name, " at call ", nth), func(t *testing.T) {
				sim.Fail(nth, failure)
				r := &trial{T: t}
				r.run()
				if left := sim.Count(); left.Contexts+left.DeviceBytes+left.PinnedBytes != 0 {
					t.Fatalf("left behind: %+v", left)
				}
				switch {
				case r.fault:
					faults++
				case r.refusal:
					refusals++
				case failure == sim.Crash: // a lack of memory may be cured by freeing what is idle
					t.Error("the failure went unnoticed")
				}
			})
		}
		t.Logf("%s: %d calls gave %d refusals and %d faults", name, calls, refusals, faults)
		if refusals < 10 || faults < 10 {
			t.Error("too few of one kind were tried")
		}
	}
}

// A product of this size is written by two launches.
func TestHalfWrittenProductIsAFault(t *testing.T) {
	sim.Require(t)
	defer sim.Fail(0, 0)
	const rows, terms = 257, 4096
	for nth, halfWritten := 1, false; !halfWritten; nth++ {
		dev, err := gpu.Open(0, 0)
		must(t, err)
		s, err := dev.Open()
		must(t, err)
		array := func(value byte, shape ...int) device.Array {
			span, err := s.Upload(bytes.Repeat([]byte{value}, shape[0]*shape[1]))
			must(t, err)
			return device.Array{DType: tensor.Uint8, Shape: shape, Span: span}
		}
		out, a, b := array(9, rows, 1), array(1, rows, terms), array(1, terms, 1)
		launches := sim.Count().Launches
		sim.Fail(nth, sim.OutOfMemory)
		if s.MatMul(out, a, b, time.Time{}) == nil {
			t.Fatalf("call %d failed unnoticed, or there was no second launch", nth)
		}
		started := sim.Count().Launches > launches
		if started != (dev.Err() != nil) {
			t.Errorf("call %d: a launch was made: %v; the fault: %v", nth, started, dev.Err())
		}
		halfWritten = started && strings.Contains(dev.Err().Error(), "part of the way")
		s.Close()
		must(t, dev.Close())
	}
}

func TestRefusedSizeIsNoFault(t *testing.T) {
	sim.Require(t)
	dev := open(t, 0, 0)
	s := openStream(t, dev)
	span, err := s.Alloc(8)
	must(t, err)
	const allocation = 2 // the first call sets the context
	sim.Fail(allocation, sim.BadValue)
	_, reserveErr := dev.Reserve(8)
	sim.Fail(allocation, sim.BadValue)
	_, pinErr := s.Download(span)
	if !errors.Is(reserveErr, fault.OutOfSpace) || !errors.Is(pinErr, fault.OutOfSpace) || dev.Err() != nil {
		t.Errorf("reserving gave %v, pinning %v, and the fault is %v", reserveErr, pinErr, dev.Err())
	}
}
