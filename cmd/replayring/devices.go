package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

// devices opens each device when it is first named.
type devices struct {
	host      device.Device
	disk      device.Device
	standard  device.Device // for definitions that name none
	hostLimit int64
	openGPU   func(ordinal int) (device.Device, error)

	mu   sync.Mutex
	gpus map[int]device.Device
}

// openDevices opens host memory, the disk, and the GPU that --device asks for, if any.
func openDevices(c *serveCommand, log *slog.Logger) (*devices, error) {
	limit := int64(c.MemoryLimit)
	d := &devices{hostLimit: limit, gpus: map[int]device.Device{}}
	d.openGPU = func(ordinal int) (device.Device, error) { return openGPU(ordinal, limit, c.GPUWait, log) }
	if limit == 0 {
		if d.hostLimit = defaultMemoryLimit(); d.hostLimit == 0 {
			return nil, errors.New("cannot tell how much memory is available; set --memory-limit")
		}
	}
	if c.ScratchDir != "" {
		if err := host.CheckScratch(c.ScratchDir); err != nil {
			return nil, err
		}
	}
	d.host = host.New(d.hostLimit)
	d.disk = host.NewDisk(d.host, host.DiskOptions{Dir: c.scratchDir, Limit: int64(c.ScratchLimit)})
	if err := d.choose(c.Device, log); err != nil {
		return nil, errors.Join(err, d.close())
	}
	return d, nil
}

// scratchDir returns where tables on disk go. Their files have no names, so they can share the data directory.
func (c *serveCommand) scratchDir() (string, error) {
	if dir := cmp.Or(c.ScratchDir, c.DataDir); dir != "" {
		return dir, nil
	}
	cache, err := os.UserCacheDir()
	return filepath.Join(cache, "replayring"), err
}

func defaultMemoryLimit() int64 { return host.Available() / 10 * 8 }

// choose sets the device for definitions that name none.
func (d *devices) choose(name string, log *slog.Logger) (err error) {
	if name == "auto" {
		reason := "the GPU is usable"
		if d.standard, err = d.gpu(0); err != nil {
			d.standard, reason = d.host, err.Error()
		}
		log.Info("chose a device", "device", d.standard.Name(), "reason", reason)
		return nil
	}
	if name == device.Disk {
		return errors.New(`--device: disk is for single tables; give each of those "device": "disk"`)
	}
	if d.standard, err = d.named(cmp.Or(name, "cpu")); err != nil {
		return fmt.Errorf("--device: %w", err)
	}
	return nil
}

func (d *devices) named(name string) (device.Device, error) {
	switch name {
	case "", "auto":
		return d.standard, nil
	case "cpu":
		return d.host, nil
	case device.Disk:
		return d.disk, nil
	case "cuda":
		return d.gpu(0)
	}
	if digits, isGPU := strings.CutPrefix(name, "cuda:"); isGPU {
		if ordinal, err := strconv.ParseUint(digits, 10, 16); err == nil {
			return d.gpu(int(ordinal))
		}
	}
	return nil, fault.Invalid.Errorf("unknown device %q, want cpu, cuda, cuda:N, auto or, for a table, disk", name)
}

func (d *devices) gpu(ordinal int) (device.Device, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gpus[ordinal] == nil {
		opened, err := d.openGPU(ordinal)
		if err != nil {
			return nil, fault.Invalid.Errorf("cannot use the device cuda:%d: %w", ordinal, err)
		}
		d.gpus[ordinal] = opened
	}
	return d.gpus[ordinal], nil
}

// faulted reports whether any device has had a fault, which may have corrupted its memory.
func (d *devices) faulted() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, gpu := range d.gpus {
		if gpu.Err() != nil {
			return true
		}
	}
	return d.host.Err() != nil || d.disk.Err() != nil
}

func (d *devices) close() error {
	err := errors.Join(d.disk.Close(), d.host.Close())
	for _, gpu := range d.gpus {
		err = errors.Join(err, gpu.Close())
	}
	return err
}
