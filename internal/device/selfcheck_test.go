package device_test

import (
	"errors"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
)

// tampered is the host, with a say in each download.
type tampered struct {
	device.Device
	download func(data []byte) error
}

type tamperedStream struct {
	device.Stream
	download func(data []byte) error
}

func (d tampered) Open() (device.Stream, error) {
	stream, err := d.Device.Open()
	return tamperedStream{stream, d.download}, err
}

func (s tamperedStream) Download(src device.Span) ([]byte, error) {
	return src.Host, s.download(src.Host)
}

func TestSelfCheckFindsOneWrongBitInAnyResult(t *testing.T) {
	found := map[string]bool{}
	for nth := 1; ; nth++ {
		downloads, last := 0, 0
		err := device.SelfCheck(tampered{host.New(0), func(data []byte) error {
			if downloads++; downloads == nth {
				last = len(data) - 1
				data[last] ^= 1
			}
			return nil
		}}, host.New(0))
		if downloads < nth {
			if err != nil || len(found) != downloads || !found["gather"] || !found["scatter"] {
				t.Errorf("a sound device gave %v; of %d results, these were found wrong: %v", err, downloads, found)
			}
			return
		}
		wrong, ok := errors.AsType[*device.Disagreement](err)
		if !ok || wrong.Offset != last || wrong.Got^wrong.Want != 1 {
			t.Fatalf("a wrong bit in byte %d of result %d gave %v", last, nth, err)
		}
		found[wrong.Work] = true
	}
}

func TestSelfCheckPassesOnAFailure(t *testing.T) {
	failure := errors.New("no memory")
	err := device.SelfCheck(tampered{host.New(0), func([]byte) error { return failure }}, host.New(0))
	if !errors.Is(err, failure) {
		t.Errorf("got %v, want %v", err, failure)
	}
}
