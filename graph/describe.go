package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Description is a thing's definition together with its name and its present figures.
type Description struct {
	Epoch string
	JSON  []byte

	label string
}

// heading starts every description.
type heading struct {
	Name      string `json:"name"`
	Epoch     string `json:"epoch"`
	Timeline  string `json:"timeline,omitzero"`
	Bytes     *int   `json:"bytes,omitzero"` // of memory
	DiskBytes int    `json:"disk_bytes,omitzero"`
}

func headingOf(en *entry) heading {
	r := en.resource
	return heading{en.name, en.epoch, r.Timeline(), new(r.Bytes() - r.DiskBytes()), r.DiskBytes()}
}

// Describe returns the description of a thing. It counts as no draw.
func (e *Engine) Describe(kind Kind, name string) (description Description, err error) {
	en, err := e.find(kind, name)
	if err != nil {
		return Description{}, err
	}
	err = en.onLatest(func(en *entry) (err error) {
		description, err = e.describe(en)
		return err
	})
	return description, err
}

func (e *Engine) describe(en *entry) (_ Description, err error) {
	var described any
	switch r := en.resource.(type) {
	case *buffer.Table:
		described, err = e.describeTable(en, r)
	case *buffer.Variable:
		described = struct {
			heading
			schema.Variable
		}{headingOf(en), schema.Variable{DType: r.Spec().DType, Shape: r.Spec().Shape, Device: en.device}}
	case *buffer.Weights:
		described, err = e.describeWeights(en, r)
	default:
		described, err = describeGraph(en)
	}
	return Description{Epoch: en.epoch, JSON: schema.Encode(described), label: en.label()}, err
}

func (e *Engine) describeTable(en *entry, t *buffer.Table) (any, error) {
	e.catalog.mu.RLock()
	definition := *en.table
	e.catalog.mu.RUnlock()
	definition.Device = en.device
	var figures buffer.Figures
	_, err := e.transact(t, buffer.Read, func(r *run) { figures = r.tx.Figures(t) })
	return describedTable(headingOf(en), definition, figures), err
}

// describedTable puts the figures of each axis, of each consumer and of the groups beside their definitions.
func describedTable(h heading, definition schema.Table, figures buffer.Figures) any {
	type axis struct {
		schema.Axis
		buffer.AxisFigures
	}
	type consumer struct {
		schema.Consumer
		buffer.ConsumerFigures
	}
	type groups struct {
		schema.Groups
		buffer.GroupFigures
	}
	described := struct {
		heading
		schema.Table
		buffer.TableFigures
		FreeFrames []int               `json:"free_frames,omitzero"`
		Ragged     map[string]axis     `json:"ragged,omitempty"`
		Consumers  map[string]consumer `json:"consumers,omitempty"`
		Groups     *groups             `json:"groups,omitzero"`
	}{h, definition, figures.TableFigures, figures.FreeFrames, map[string]axis{}, map[string]consumer{}, nil}
	for name, now := range figures.Ragged {
		described.Ragged[name] = axis{definition.Ragged[name], now}
	}
	for name, now := range figures.Consumers {
		described.Consumers[name] = consumer{definition.Consumers[name], now}
	}
	if figures.Groups != nil {
		described.Groups = &groups{*definition.Groups, *figures.Groups}
	}
	return described
}

// describeWeights leaves out the tensors, which may be thousands. It shows them as their bytes, since every variable has a dtype and a shape.
func (e *Engine) describeWeights(en *entry, w *buffer.Weights) (any, error) {
	type figures struct {
		Tensors int   `json:"tensors"`
		Version int64 `json:"version"`
	}
	now := figures{Tensors: len(w.Definition().Tensors)}
	_, err := e.transact(w, buffer.Read, func(r *run) { now.Version = r.tx.WeightsVersion(w) })
	return struct {
		heading
		schema.Variable
		Weights figures `json:"weights"`
	}{headingOf(en), schema.Variable{DType: tensor.Uint8, Shape: []int{w.Size()}, Device: en.device}, now}, err
}

// Layout returns the definition of a variable that holds weights.
func (e *Engine) Layout(name string) ([]byte, error) {
	en, err := e.find(Variable, name)
	if err != nil {
		return nil, err
	}
	if _, isWeights := en.resource.(*buffer.Weights); !isWeights {
		return nil, fault.Invalid.Errorf("%s holds one tensor, not weights", en.label())
	}
	return en.definition, nil
}

func describeGraph(en *entry) (any, error) {
	var definition graphDefinition
	err := schema.Decode(en.definition, &definition)
	results := map[string]tensor.Spec{}
	for _, out := range en.programs["run"].outputs {
		results[out.name] = out.spec
	}
	return struct {
		heading
		graphDefinition
		Results map[string]tensor.Spec `json:"results"`
		IDs     idTables               `json:"ids"`
	}{heading{Name: en.name, Epoch: en.epoch}, definition, results, en.programs["run"].ids}, err
}
