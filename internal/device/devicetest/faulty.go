package devicetest

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// ErrInjected is the failure that FailAfter arranges. Its code is fault.OutOfSpace.
var ErrInjected = fault.OutOfSpace.Errorf("injected device failure")

// An address of a Faulty is a block's number followed by this many bits of offset.
const offsetBits = 36

// Faulty wraps a device as a GPU that fails on demand. Whatever it wraps, its spans have no Host, Upload
// and Download copy, and a download holds garbage before Wait and after Close. It panics when a caller breaks
// the contract: with a span that is foreign, dead or misaligned, or by scattering to one byte twice.
type Faulty struct {
	inner device.Device

	mu         sync.Mutex
	blocks     map[uint64]device.Span // the inner device's live spans, by number
	lastBlock  uint64
	countdown  int
	fired      bool
	broken     error
	downloaded int
	draws      atomic.Int64
}

// NewFaulty wraps inner, which its Close closes.
func NewFaulty(inner device.Device) *Faulty {
	return &Faulty{inner: inner, blocks: map[uint64]device.Span{}}
}

// FailAfter makes the nth next call on any stream, Wait and Close aside, fail with ErrInjected and
// queue nothing. The next call is 1, and 0 disarms. It resets Fired.
func (f *Faulty) FailAfter(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.countdown, f.fired = n, false
}

// Fired reports whether the call chosen by the last FailAfter has failed.
func (f *Faulty) Fired() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fired
}

// Break makes Err and every Wait return err from now on.
func (f *Faulty) Break(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.broken == nil {
		f.broken = err
	}
}

// Downloaded returns the bytes that all streams have downloaded so far.
func (f *Faulty) Downloaded() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.downloaded
}

// Draws returns how often a stream has been asked to Draw.
func (f *Faulty) Draws() int { return int(f.draws.Load()) }

// Name returns a GPU's name, even if the wrapped device is the host.
func (f *Faulty) Name() string {
	if name := f.inner.Name(); name != "cpu" {
		return name
	}
	return "cuda:0"
}

// Reserve implements device.Device.
func (f *Faulty) Reserve(size int) (device.Span, error) { return f.wrap(f.inner.Reserve(size)) }

// Free implements device.Device.
func (f *Faulty) Free(span device.Span) {
	inner := f.unwrap(span)
	f.forget(span)
	f.inner.Free(inner)
}

// Open implements device.Device.
func (f *Faulty) Open() (device.Stream, error) {
	inner, err := f.inner.Open()
	if err != nil {
		return nil, err
	}
	return &faultyStream{dev: f, inner: inner}, nil
}

// Err implements device.Device.
func (f *Faulty) Err() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.broken != nil {
		return f.broken
	}
	return f.inner.Err()
}

// Close implements device.Device.
func (f *Faulty) Close() error { return f.inner.Close() }

// trip counts one fallible call, and fails the chosen one.
func (f *Faulty) trip() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.countdown > 0 {
		if f.countdown--; f.countdown == 0 {
			f.fired = true
			return ErrInjected
		}
	}
	return nil
}

func (f *Faulty) wrap(inner device.Span, err error) (device.Span, error) {
	if err != nil {
		return device.Span{}, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastBlock++
	f.blocks[f.lastBlock] = inner
	return device.Span{GPU: f, Address: f.lastBlock << offsetBits, Size: inner.Size}, nil
}

func (f *Faulty) unwrap(span device.Span) device.Span {
	if span.Size == 0 {
		return device.Span{}
	}
	if span.GPU != device.Device(f) {
		panic(fmt.Sprintf("devicetest: a span of %d bytes is not on the device that it was passed to", span.Size))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	block, ok := f.blocks[span.Address>>offsetBits]
	if !ok {
		panic("devicetest: a span is used after its Free, or its stream's Close")
	}
	offset := int(span.Address & (1<<offsetBits - 1))
	return block.Slice(offset, offset+span.Size)
}

func (f *Faulty) forget(span device.Span) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.blocks, span.Address>>offsetBits)
}
