//go:build !race

// TestConforms takes the same streams through the race detector, under which the suite is slow.

package host_test

import (
	"testing"

	"github.com/replayring/replayring/internal/device/devicetest"
)

func TestDiskConforms(t *testing.T) {
	t.Setenv("REPLAYRING_TEST_LARGE", "") // the temporary folder may not have 4 GiB
	devicetest.Run(t, diskIn(t, t.TempDir(), 0))
}
