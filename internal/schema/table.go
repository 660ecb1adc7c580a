package schema

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

// Table is a table's definition. Once parsed, its optional values are all filled in.
type Table struct {
	Capacity  int                 `json:"capacity"`
	Fields    map[string]Field    `json:"fields"`
	Sampler   Sampler             `json:"sampler"`
	Evict     string              `json:"evict,omitzero"` // empty for Oldest
	MinSize   int                 `json:"min_size"`
	RateLimit *RateLimit          `json:"rate_limit,omitzero"`
	Episodes  *Episodes           `json:"episodes,omitzero"`
	Sequence  *Sequence           `json:"sequence,omitzero"`
	Frames    Frames              `json:"frames,omitzero"`
	Ragged    map[string]Axis     `json:"ragged,omitzero"`
	Consumers map[string]Consumer `json:"consumers,omitzero"`
	Groups    *Groups             `json:"groups,omitzero"`
	Device    string              `json:"device,omitzero"`
}

// The kinds of sampler.
const (
	Uniform     = "uniform"
	Prioritized = "prioritized"
	FIFO        = "fifo"
)

// samplerKind is what the rest of a table must know of a kind of sampler.
type samplerKind struct {
	name       string
	priorities bool // rows have a _priority, and the sampler an alpha and an epsilon
	consumes   bool // a draw takes its row out, so appends wait for room
}

var samplerKinds = []samplerKind{
	{name: Uniform},
	{name: Prioritized, priorities: true},
	{name: FIFO, consumes: true},
}

// Sampler says how rows are drawn.
type Sampler struct {
	Kind    string   `json:"kind"`
	Alpha   *float64 `json:"alpha,omitzero"`
	Epsilon *float64 `json:"epsilon,omitzero"`
}

func (s Sampler) kind() samplerKind {
	for _, kind := range samplerKinds {
		if kind.name == s.Kind {
			return kind
		}
	}
	return samplerKind{}
}

// HasPriorities reports whether rows are drawn by their _priority.
func (s Sampler) HasPriorities() bool { return s.kind().priorities }

// Consumes reports whether the table is a queue: whether a draw takes its row out.
func (s Sampler) Consumes() bool { return s.kind().consumes }

// RateLimit makes samples or appends wait, to hold the draws per appended row near SamplesPerInsert.
type RateLimit struct {
	SamplesPerInsert float64 `json:"samples_per_insert"`
	Tolerance        float64 `json:"tolerance"`
}

const (
	// maxSlots is the most that an int32 slot can address.
	maxSlots = math.MaxInt32
	// maxAlpha keeps priority^alpha finite in float64 for every float32 priority, even when summed over a full table.
	maxAlpha = 6
)

// ParseTable reads and checks a table's definition.
func ParseTable(text []byte, maxFields, maxRank int) (*Table, error) {
	t := &Table{MinSize: 1}
	if err := Decode(text, t); err != nil {
		return nil, err
	}
	if t.Capacity == 0 {
		return nil, fault.Invalid.Errorf(`"capacity" is missing or 0; set it to the number of rows that the table is to hold`)
	}
	if t.Capacity < 1 || t.Capacity > maxSlots {
		return nil, fault.Invalid.Errorf("capacity is %d, want 1 to %d", t.Capacity, maxSlots)
	}
	if err := t.checkFields(maxFields, maxRank); err != nil {
		return nil, err
	}
	for _, step := range []func() error{
		t.Sampler.complete, t.completeEviction, t.completeEpisodes, t.completeSequence, t.completeFrames,
		t.completeAxes, t.checkLate, t.completeGroups, t.completeConsumers, t.checkGates,
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// Tuned returns a copy of t with the min_size and rate_limit of a patch.
func (t *Table) Tuned(patch []byte) (*Table, error) {
	changes := struct {
		MinSize   int            `json:"min_size"`
		RateLimit jsontext.Value `json:"rate_limit"`
	}{MinSize: t.MinSize}
	if err := Decode(patch, &changes); err != nil {
		return nil, err
	}
	tuned := *t
	tuned.MinSize = changes.MinSize
	if changes.RateLimit != nil {
		tuned.RateLimit = nil
		if err := Decode(changes.RateLimit, &tuned.RateLimit); err != nil {
			return nil, fmt.Errorf("rate_limit: %w", err)
		}
	}
	return &tuned, tuned.checkGates()
}

// FieldNames returns the fields' names in order.
func (t *Table) FieldNames() []string { return slices.Sorted(maps.Keys(t.Fields)) }

func (t *Table) checkFields(maxFields, maxRank int) error {
	if len(t.Fields) == 0 {
		return fault.Invalid.Errorf(`"fields" is missing or empty`)
	}
	if len(t.Fields) > maxFields {
		return fault.TooLarge.Errorf("%d fields, and the limit is %d", len(t.Fields), maxFields)
	}
	for _, name := range t.FieldNames() {
		if err := CheckFieldName("field", name); err != nil {
			return err
		}
		field := t.Fields[name]
		if err := field.complete(name, maxRank); err != nil {
			return fmt.Errorf("field %q: %w", name, err)
		}
		t.Fields[name] = field
	}
	return nil
}

func (s *Sampler) complete() error {
	if s.Kind = cmp.Or(s.Kind, Uniform); s.kind().name == "" {
		var names []string
		for _, kind := range samplerKinds {
			names = append(names, kind.name)
		}
		return fault.Invalid.Errorf("sampler: unknown kind %q, want %s", s.Kind, fault.List(names, "or"))
	}
	if !s.HasPriorities() {
		if s.Alpha != nil || s.Epsilon != nil {
			return fault.Invalid.Errorf(`sampler: alpha and epsilon need the kind "prioritized", not %q`, s.Kind)
		}
		return nil
	}
	fill(&s.Alpha, 0.6)
	fill(&s.Epsilon, 1e-6)
	if *s.Alpha < 0 || *s.Alpha > maxAlpha {
		return fault.Invalid.Errorf("sampler: alpha is %v, want 0 to %d", *s.Alpha, maxAlpha)
	}
	if *s.Epsilon != 0 && (*s.Epsilon < math.SmallestNonzeroFloat32 || *s.Epsilon > math.MaxFloat32) {
		return fault.Invalid.Errorf("sampler: epsilon is %v, want 0 or a positive float32", *s.Epsilon)
	}
	return nil
}

// checkGates checks the settings that make requests wait: min_size, rate_limit and a queue's restrictions.
func (t *Table) checkGates() error {
	if t.Sampler.Consumes() && (t.RateLimit != nil || t.Frames != nil || t.Sequence != nil) {
		return fault.Invalid.Errorf("a fifo queue takes no rate_limit, frames or sequence: it delivers every row exactly once")
	}
	if t.MinSize < 0 || t.MinSize > t.MostReady() {
		return fault.Invalid.Errorf("min_size is %d, want 0 to %d, the most that this table can have ready", t.MinSize, t.MostReady())
	}
	if limit := t.RateLimit; limit != nil {
		if min(limit.SamplesPerInsert, limit.Tolerance) <= 0 || max(limit.SamplesPerInsert, limit.Tolerance) > 1e18 {
			return fault.Invalid.Errorf("rate_limit: samples_per_insert is %v and tolerance is %v, want both above 0 and at most 1e18",
				limit.SamplesPerInsert, limit.Tolerance)
		}
	}
	return nil
}

// Unit names what the table's draws are, for messages.
func (t *Table) Unit() string {
	if t.Sequence != nil {
		return "windows"
	}
	return "rows"
}

// MostReady returns an upper bound on the rows that a draw can start at. A min_size above it could never be reached.
func (t *Table) MostReady() int {
	switch s := t.Sequence; {
	case s == nil || s.Ends == Pad:
		return t.Capacity
	case s.Ends == Cross:
		// One long stream has a window every Stride rows. Streams of just Length rows have one each, which is more if Stride is long.
		return max((t.Capacity-s.Length) / *s.Stride + 1, t.Capacity/s.Length)
	default:
		return t.Capacity - s.Length + 1
	}
}

// fill gives an optional value its default, unless it is set.
func fill[T any](value **T, fallback T) {
	if *value == nil {
		*value = &fallback
	}
}
