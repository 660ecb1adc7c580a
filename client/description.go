package client

import (
	"encoding/json"
	"time"

	"github.com/replayring/replayring/tensor"
)

// Description is a thing's definition with its present figures. A field that its kind lacks is zero.
type Description struct {
	Name     string                 `json:"name"`
	Epoch    string                 `json:"epoch"`
	Timeline string                 `json:"timeline"` // of a table or variable, as in Batch.Epoch
	Device   string                 `json:"device"`
	Bytes    int64                  `json:"bytes"`
	Capacity int64                  `json:"capacity"`
	Evict    string                 `json:"evict"`  // "random", "reservoir" or "lowest"; empty if the oldest row makes way
	Fields   map[string]tensor.Spec `json:"fields"` // of one row, or of one step of a ragged field. A string's step is a uint8
	Size     int64                  `json:"size"`
	Holes    int64                  `json:"holes"`
	Ready    int64                  `json:"ready"`
	Appended int64                  `json:"appended"`
	Sampled  int64                  `json:"sampled"`
	Altered  int64                  `json:"altered"` // how many times, in place

	// DiskBytes is the size of the file of a table on disk. Bytes counts only memory.
	DiskBytes int64 `json:"disk_bytes"`
	// EvictedEarly counts the rows that went before the table was full, because a ring of frames or an axis was.
	EvictedEarly int64 `json:"evicted_early"`

	// Forms says of each field whether it is ragged, a string or late.
	Forms     map[string]tensor.Form `json:"-"`
	Ragged    map[string]Axis        `json:"ragged"`
	Consumers map[string]Consumer    `json:"consumers"`
	Groups    *Groups                `json:"groups"`
	// Dropped counts the rows ever dropped, by reason: "attempts", "incomplete", "stale" and "removed".
	Dropped map[string]int64 `json:"dropped"`

	// JSON is the server's whole description, which has more than the fields above.
	JSON json.RawMessage `json:"-"`
	// Created is set by Define if the thing is new. It may be false if an attempt made the thing and its reply was lost.
	Created bool `json:"-"`
}

// Axis is a ring that holds the steps of ragged fields, or the bytes of a string field.
type Axis struct {
	Capacity int64 `json:"capacity"`
	Max      int64 `json:"max"`  // in one row
	Used     int64 `json:"used"` // now. A removed row's steps count until the ring passes over it
}

// Consumer is a consumer's definition, and its figures in rows, windows or groups.
type Consumer struct {
	Needs    []string `json:"needs"`
	Passes   int      `json:"passes"`
	Order    string   `json:"order"`
	Lease    Duration `json:"lease"` // 0 if it has none
	Attempts int      `json:"attempts"`
	Hold     bool     `json:"hold"`
	By       string   `json:"by"`
	Stride   int      `json:"stride"`

	Available int64 `json:"available"` // now
	Leased    int64 `json:"leased"`    // now
	Finished  int64 `json:"finished"`  // ever
	Expired   int64 `json:"expired"`   // ever
	// Lacks says in words why the other rows are not available.
	Lacks string `json:"lacks"`
}

// Groups is the definition of a table's groups, and their figures.
type Groups struct {
	Size    int      `json:"size"`
	Min     int      `json:"min"`
	Timeout Duration `json:"timeout"`  // 0 if there is none
	MaxOpen int64    `json:"max_open"` // 0 if there is no bound

	Open    int64 `json:"open"`    // now
	Sealed  int64 `json:"sealed"`  // now
	Live    int64 `json:"live"`    // now: open, or sealed and not finished by a consumer that holds
	Dropped int64 `json:"dropped"` // ever
	// Below is the bound that Expire has set, or nil.
	Below *int64 `json:"below"`
	// OldestOpen is the age of the oldest open group, in seconds.
	OldestOpen float64 `json:"oldest_open"`
}

// Duration is a time that JSON has as text, such as "60s".
type Duration struct{ time.Duration }

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) (err error) {
	d.Duration, err = time.ParseDuration(string(text))
	return err
}

// stringType is the dtype that a definition gives a string field.
const stringType = "string"

// fieldJSON is a field as definitions write it.
type fieldJSON struct {
	DType   string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Ragged  string `json:"ragged,omitempty"`
	Late    bool   `json:"late,omitempty"`
	Default any    `json:"default,omitempty"`
}

// UnmarshalJSON implements json.Unmarshaler.
func (d *Description) UnmarshalJSON(text []byte) error {
	type plain Description // without this method
	described := struct {
		*plain
		Fields map[string]fieldJSON `json:"fields"`
	}{plain: (*plain)(d)}
	if err := json.Unmarshal(text, &described); err != nil || described.Fields == nil {
		return err
	}
	d.Fields, d.Forms = map[string]tensor.Spec{}, map[string]tensor.Form{}
	for name, field := range described.Fields {
		spec := tensor.Spec{DType: tensor.Uint8, Shape: field.Shape}
		form := tensor.Form{Axis: field.Ragged, IsString: field.DType == stringType, Shape: field.Shape, Late: field.Late}
		if form.IsString {
			form.Axis = name
		} else if err := spec.DType.UnmarshalText([]byte(field.DType)); err != nil {
			return err
		}
		d.Fields[name], d.Forms[name] = spec, form
	}
	return nil
}
