//go:build !cuda

package main

import (
	"errors"
	"log/slog"

	"github.com/replayring/replayring/internal/device"
)

const build = "cpu"

// internal/recipe sets this to its own reason when it links.
var whyNoGPU = "it was built by `go` alone. On Linux on x86-64, build it with `make` or `pip install .`"

func openGPU(int, int64, string, *slog.Logger) (device.Device, error) {
	return nil, errors.New("this server has no GPU support: " + whyNoGPU)
}
