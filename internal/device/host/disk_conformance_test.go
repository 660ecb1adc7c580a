//go:build !race

// TestConforms takes the same streams through the race detector, under which the suite is slow.

package host_test

import (
	"testing"

	"github.com/replayring/replayring/internal/device/devicetest"
)

func TestDiskConforms(t *testing.T) { devicetest.Run(t, diskIn(t, t.TempDir(), 0)) }
