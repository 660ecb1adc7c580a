package copies_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/replayring/replayring/buffer/internal/copies"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

const size = 4096

// value is a pool and its current copy, on a clock of the test's own.
type value struct {
	*copies.Pool
	t       *testing.T
	memory  device.Device
	current *copies.Hold
}

func withRoomFor(t *testing.T, room int64, test func(*value)) {
	synctest.Test(t, func(t *testing.T) {
		v := &value{t: t, memory: host.New(room * size)}
		v.Pool = must(copies.New(v.memory, size))
		v.write()
		test(v)
		v.Close()
		if err := v.memory.Close(); err != nil {
			t.Error(err)
		}
	})
}

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func (v *value) write() {
	draft := must(v.Take(nil))
	defer draft.Release()
	v.current.Release()
	v.current = must(draft.Share(copies.Keeping, nil))
}

// readAndWrite returns a hold on the current copy, which it then replaces.
func (v *value) readAndWrite() *copies.Hold {
	defer v.write()
	return must(v.current.Share(copies.Reading, nil))
}

func isHeld(h *copies.Hold) bool { return h.Use(func([]byte) error { return nil }) == nil }

func TestTheOldestSlowReadersFinishHoweverOftenTheValueChanges(t *testing.T) {
	withRoomFor(t, 100, func(v *value) {
		var readers []*copies.Hold
		for range 10 {
			readers = append(readers, v.readAndWrite())
		}
		for i, reader := range readers {
			if want := i < 2 || i == 9; isHeld(reader) != want {
				t.Errorf("reader %d has its copy: %t, want %t", i, !want, want)
			}
		}
	})
}

func TestAStalledReaderMakesWayBeforeOneThatGoesOn(t *testing.T) {
	withRoomFor(t, 3, func(v *value) {
		stalled, busy := v.readAndWrite(), v.readAndWrite()
		time.Sleep(time.Minute)
		isHeld(busy)
		if v.write(); isHeld(stalled) || !isHeld(busy) {
			t.Error("the wrong reader has made way")
		}
	})
}

func TestWithNoSpareMemoryAWriterInterruptsAReaderAndWaitsForItToLetGo(t *testing.T) {
	withRoomFor(t, 2, func(v *value) {
		interrupted, ended, hasLetGo := make(chan struct{}), make(chan error), false
		reader := must(v.current.Share(copies.Reading, func() { close(interrupted) }))
		go func() {
			ended <- reader.Use(func([]byte) error {
				<-interrupted
				hasLetGo = true
				return nil
			})
		}()
		synctest.Wait()
		v.write()
		if v.write(); !hasLetGo || !errors.Is(<-ended, fault.NotReady) {
			t.Error("the copy was written under its reader, or the reader was not told")
		}
	})
}

func TestASteadyHoldMakesWayOnlyOnceItHasStalled(t *testing.T) {
	withRoomFor(t, 2, func(v *value) {
		draft := must(v.Take(nil))
		for range 5 {
			time.Sleep(9 * time.Second)
			if _, err := v.Take(nil); !errors.Is(err, fault.NotReady) || !isHeld(draft) {
				t.Fatalf("a second writer got %v", err)
			}
		}
		time.Sleep(11 * time.Second)
		if v.write(); isHeld(draft) {
			t.Error("the stalled draft still has its copy")
		}
	})
}

func TestExtraCopiesAreFreedOnceTheyLieUnused(t *testing.T) {
	withRoomFor(t, 4, func(v *value) {
		hasRoom := func(count int) bool {
			span, err := v.memory.Reserve(count * size)
			v.memory.Free(span)
			return err == nil
		}
		readers := []*copies.Hold{v.readAndWrite(), v.readAndWrite(), v.readAndWrite()}
		if time.Sleep(time.Hour); hasRoom(1) {
			t.Fatal("a copy was freed under its reader")
		}
		for _, reader := range readers {
			reader.Release()
		}
		if time.Sleep(2 * time.Minute); !hasRoom(2) || hasRoom(3) {
			t.Error("want just the two reserved copies left")
		}
	})
}
