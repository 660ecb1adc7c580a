package main

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"maps"
	"slices"
	"strconv"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest"
	"github.com/replayring/replayring/internal/config"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

type checkCommand struct {
	Config       string     `arg:"" name:"file" help:"The YAML that serve's --config takes."`
	Device       string     `default:"cpu" help:"The server's --device, where auto counts as cuda. No GPU is needed here."`
	MemoryLimit  byteSize   `placeholder:"SIZE" help:"Fail if a device needs more than this."`
	ScratchLimit byteSize   `placeholder:"SIZE" help:"Fail if the tables on disk need more than this."`
	MaxBody      byteSize   `group:"Limits, as in serve" default:"256MiB" help:"The largest request."`
	Max          limitFlags `group:"Limits, as in serve" embed:"" prefix:"max-"`
	formatFlag
}

// Help is the command's longer description, for kong.
func (*checkCommand) Help() string {
	return "It makes every check that serve would, but reserves no memory, and contacts no server, broker or GPU."
}

type checkedThing struct {
	Kind      graph.Kind `json:"kind"`
	Name      string     `json:"name"`
	Device    string     `json:"device,omitempty"`
	Bytes     int64      `json:"bytes"`
	DiskBytes int64      `json:"disk_bytes,omitempty"`
}

// Run applies the file to an engine whose devices count reservations and take no memory.
func (c *checkCommand) Run() error {
	things, memory, err := c.dryRun()
	if err != nil {
		return c.print(answer{}, fault.Invalid.Errorf("%w", err))
	}
	onDisk := byteSize(memory[device.Disk])
	delete(memory, device.Disk)
	a := answer{data: map[string]any{"definitions": things, "memory": memory, "disk_bytes": int64(onDisk)}}
	a.add("KIND", "NAME", "DEVICE", "MEMORY")
	for _, t := range things {
		if t.Device == "" {
			a.add(string(t.Kind), t.Name, "-", "-")
		} else {
			a.add(string(t.Kind), t.Name, t.Device, reservedText(t.Bytes, t.DiskBytes))
		}
	}
	a.add()
	for _, name := range slices.Sorted(maps.Keys(memory)) {
		needed := byteSize(memory[name])
		if c.MemoryLimit != 0 && needed > c.MemoryLimit {
			return c.print(a, fault.OutOfSpace.Errorf("%s needs %s (%d bytes) on %s, and --memory-limit is %s", c.Config, needed, needed, name, c.MemoryLimit))
		}
		a.addf("It needs %s on %s.", needed, name)
	}
	if c.ScratchLimit != 0 && onDisk > c.ScratchLimit {
		return c.print(a, fault.OutOfSpace.Errorf("%s needs %s (%d bytes) on disk, and --scratch-limit is %s", c.Config, onDisk, onDisk, c.ScratchLimit))
	} else if onDisk > 0 {
		a.addf("It needs %s on disk.", onDisk)
	}
	if limit := defaultMemoryLimit(); c.MemoryLimit == 0 && memory["cpu"] > limit {
		a.addf("That is above the %s that a server on this machine may take now.", byteSize(limit))
	}
	return c.print(a, nil)
}

func (c *checkCommand) dryRun() (things []checkedThing, memory map[string]int64, err error) {
	file, err := config.Load(c.Config)
	if err != nil {
		return nil, nil, err
	}
	memory = map[string]int64{"cpu": 0}
	devices, err := countingDevices(c.Device, memory)
	if err != nil {
		return nil, nil, err
	}
	flags, quiet := serveCommand{MaxBody: c.MaxBody, Max: c.Max}, slog.New(slog.DiscardHandler)
	engine := graph.New(graph.Config{Host: devices.host, Device: devices.named, Limits: flags.engineLimits(), Logger: quiet})
	defer engine.Close()
	sources, err := file.Apply(engine, ingest.Options{Logger: quiet, MaxBody: int(c.MaxBody), Limits: flags.decoderLimits(), CheckOnly: true})
	if err != nil {
		return nil, nil, err
	}
	defer sources.Close()
	things = []checkedThing{}
	for _, kind := range []graph.Kind{graph.Table, graph.Variable, graph.Graph, config.Source} {
		for _, name := range file.Names(kind) {
			thing := checkedThing{Kind: kind, Name: name}
			if kind == graph.Table || kind == graph.Variable {
				described, err := engine.Describe(kind, name)
				if err := cmp.Or(err, json.Unmarshal(described.JSON, &thing)); err != nil {
					return nil, nil, err
				}
			}
			things = append(things, thing)
		}
	}
	return things, memory, nil
}

func countingDevices(standard string, totals map[string]int64) (*devices, error) {
	d := &devices{host: host.Dry("cpu", totals), disk: host.Dry(device.Disk, totals), gpus: map[int]device.Device{}}
	d.openGPU = func(ordinal int) (device.Device, error) { return host.Dry("cuda:"+strconv.Itoa(ordinal), totals), nil }
	return d, d.choose(standard, slog.New(slog.DiscardHandler))
}
