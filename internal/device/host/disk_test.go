package host_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

func diskIn(t *testing.T, dir string, limit int64) device.Device {
	dev := host.NewDisk(host.New(0), host.DiskOptions{Dir: func() (string, error) { return dir, nil }, Limit: limit})
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	return dev
}

func TestDiskKeepsToLimit(t *testing.T) { devicetest.RunLimit(t, diskIn(t, t.TempDir(), 4<<20), 4<<20) }

func TestDiskSaysWhyItHasNoRoom(t *testing.T) {
	dir := t.TempDir()
	plainFile := filepath.Join(dir, "file")
	if err := os.WriteFile(plainFile, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for place, reason := range map[string]string{dir: "free, the limit", plainFile: "cannot make a file"} {
		_, err := diskIn(t, place, 1<<60).Reserve(1 << 55)
		if !errors.Is(err, fault.OutOfSpace) || !strings.Contains(err.Error(), reason) || !strings.Contains(err.Error(), place) {
			t.Errorf("got %v, want out_of_space with %q and %s", err, reason, place)
		}
	}
}
