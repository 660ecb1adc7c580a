package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Placement returns the device that the file gives a table or variable. It overrides the stored one, so editing it moves the data.
func (f *File) Placement(kind graph.Kind, name string) (deviceName string, ok bool) {
	for _, d := range f.definitions[kind] {
		if d.name == name {
			_ = json.Unmarshal(d.member("device"), &deviceName) // "" is the server's device; Apply refuses a value that is no string
			return deviceName, true
		}
	}
	return "", false
}

// OpenDevices opens each device that the file names. Call it before restoring, so that a device that cannot be
// used is reported with its line in the file, and not as a fault of the data directory.
func (f *File) OpenDevices(open func(name string) (device.Device, error)) error {
	for _, d := range slices.Concat(f.definitions[graph.Table], f.definitions[graph.Variable]) {
		name, _ := f.Placement(d.kind, d.name)
		if _, err := open(name); err != nil {
			return f.locate(d, fmt.Errorf("%s: %w", d.label(), err))
		}
	}
	return nil
}

// Apply makes what is missing and starts the sources. If it fails it removes what it made,
// so that a data directory does not come to hold half of a mistaken file.
func (f *File) Apply(engine *graph.Engine, options ingest.Options) (sources *ingest.Sources, err error) {
	var made, restored []definition
	defer func() {
		if err != nil {
			for _, d := range slices.Backward(made) {
				err = errors.Join(err, engine.Remove(d.kind, d.name))
			}
		}
	}()
	for _, d := range slices.Concat(f.definitions[graph.Table], f.definitions[graph.Variable], f.definitions[graph.Graph]) {
		switch created, err := engine.Define(d.kind, d.name, d.json); {
		case errors.Is(err, fault.Conflict):
			return nil, f.locate(d, fmt.Errorf("%w\n--data-dir holds another definition: make the file agree, "+
				"or start without --config and DELETE the %s", err, d.kind))
		case err != nil:
			return nil, f.locate(d, err)
		case created:
			made = append(made, d)
		case d.kind == graph.Table:
			restored = append(restored, d)
		}
	}
	for _, d := range restored {
		if err := tune(engine, d); err != nil {
			return nil, f.locate(d, err)
		}
	}
	if sources, err = ingest.New(engine, f.Sources, options); err != nil {
		for _, d := range f.definitions[Source] {
			if strings.HasPrefix(err.Error(), d.label()) {
				return nil, f.locate(d, err)
			}
		}
		return nil, fmt.Errorf("%s: %w", f.path, err)
	}
	return sources, nil
}

// tune gives a restored table the file's min_size and rate_limit, or their defaults. Define ignores both when it compares.
func tune(engine *graph.Engine, d definition) error {
	patch := map[string]jsontext.Value{"min_size": jsontext.Value("1"), "rate_limit": jsontext.Value("null")}
	for key := range patch {
		if value := d.member(key); value != nil && value.Kind() != 'n' {
			patch[key] = value
		}
	}
	return engine.Tune(d.name, schema.Encode(patch))
}
