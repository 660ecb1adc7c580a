//go:build cuda

package main

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/replayring/replayring/gpu"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
)

const build, whyNoGPU = "cuda", ""

var gpuWaits = map[string]gpu.Wait{"block": gpu.Block, "yield": gpu.Yield}

// openGPU returns a GPU that has passed the self-check.
func openGPU(ordinal int, limit int64, wait string, log *slog.Logger) (device.Device, error) {
	dev, err := gpu.OpenWaiting(ordinal, limit, gpuWaits[wait])
	if err != nil {
		return nil, err
	}
	hardware, err := gpu.Describe(dev)
	if err == nil {
		err = checkAgainstHost(dev)
	}
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	log.Info("opened a GPU", "gpu", dev.Name(), "model", hardware.Model, "wait", wait)
	if hardware.Exclusive {
		log.Warn("the GPU is in exclusive compute mode, so without MPS a trainer cannot use it beside the server", "gpu", dev.Name())
	}
	return dev, nil
}

func checkAgainstHost(dev device.Device) error {
	reference := host.New(0) // the check reserves nothing
	defer reference.Close()
	err := device.SelfCheck(dev, reference)
	if _, wrong := errors.AsType[*device.Disagreement](err); wrong {
		return fmt.Errorf("the GPU computes wrongly (%w): use another GPU or driver, "+
			"and if the card is sound report this with the output of `nvidia-smi`", err)
	}
	return err
}
