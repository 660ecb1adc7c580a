package graph

import (
	"slices"
	"strings"
	"weak"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Mix is the verb that draws one batch from several tables. It goes with their names, separated by commas.
// A mix is in no catalog, so it needs no right to define things, and keeps no table from being altered or removed.
const Mix = "mix"

const maxMixed = 64

// mix is a program's view of its tables. Like a table's route, it has a register for each tensor that may come in, and
// then one for each that may go out. The tensors are the columns of all the tables, each name once, and last _table.
type mix struct {
	*Program
	parts  []mixPart
	byName map[string]int // the tensors
	shared []bool         // by tensor: whether every table has it
	gpu    device.Device  // on which the batch is made: that of the first table on one, or nil
}

// mixPart is one place in a mix. A table may have several.
type mixPart struct {
	*entry
	rows          *buffer.Table
	columns       []int   // by tensor: the table's column, or -1
	terminated    *string // the name of that field, if the table has episodes
	hasPriorities bool
}

// findMix returns the program for some tables. The first one remembers it until the next garbage collection.
func (e *Engine) findMix(names string) (*Program, error) {
	if count := strings.Count(names, ",") + 1; count > maxMixed {
		return nil, fault.TooLarge.Errorf("the mix has %d tables, and the limit is %d", count, maxMixed)
	}
	var tables []*entry
	for name := range strings.SplitSeq(names, ",") {
		en, err := e.find(Table, name)
		if err != nil {
			return nil, err
		}
		tables = append(tables, en)
	}
	if last := tables[0].lastMix.Load(); last != nil {
		if m := last.Value(); m != nil && slices.EqualFunc(m.parts, tables, func(p mixPart, en *entry) bool { return p.entry == en }) {
			return m.Program, nil
		}
	}
	m := e.newMix(names, tables)
	remembered := weak.Make(m)
	tables[0].lastMix.Store(&remembered)
	return m.Program, nil
}

func (e *Engine) newMix(names string, tables []*entry) *mix {
	of := &entry{kind: Table, name: names, device: tables[0].device}
	m := &mix{Program: newProgram(e, of, Mix), byName: map[string]int{}}
	for _, en := range tables {
		if m.addPart(en); !slices.Contains(of.uses, en) {
			of.uses, m.needs = append(of.uses, en), append(m.needs, need{access.Read, Table, en.name})
			m.locks = m.locks.With(en.resource, buffer.Draws)
		}
		if gpu := en.resource.(*buffer.Table).GPU(); m.gpu == nil && gpu != nil {
			m.gpu, of.device = gpu, en.device
		}
	}
	m.addTensor("_table", tensor.Spec{DType: tensor.Int64})
	m.shared = slices.Repeat([]bool{true}, len(m.outputs))
	for i := range m.parts {
		part := &m.parts[i]
		part.columns = slices.Repeat([]int{-1}, len(m.outputs))
		for c, column := range part.rows.Columns() {
			part.columns[m.byName[column.Name]] = c
		}
		for k, c := range part.columns {
			m.shared[k] = m.shared[k] && c >= 0
		}
	}
	for k := range m.outputs {
		m.outputs[k].register = len(m.outputs) + k
	}
	m.mix, m.registers, m.ownKept, m.movesRows = m, make([]device.Array, 2*len(m.outputs)), true, true
	m.steps, m.input, m.bound = []step{{run: m.run}}, m.findInput, m.lockForUpdate
	return m
}

func (m *mix) addPart(en *entry) {
	part := mixPart{entry: en, rows: en.resource.(*buffer.Table)}
	_, err := part.rows.Input(buffer.Update, "_priority")
	part.hasPriorities = err == nil
	m.engine.catalog.mu.RLock()
	if episodes := en.table.Episodes; episodes != nil {
		part.terminated = episodes.Terminated
	}
	m.engine.catalog.mu.RUnlock()
	for _, column := range part.rows.Columns() {
		m.addTensor(column.Name, column.Spec)
	}
	m.addCompanions(&part)
	m.parts = append(m.parts, part)
}

func (m *mix) addTensor(name string, spec tensor.Spec) {
	if _, known := m.byName[name]; !known {
		m.byName[name], m.outputs = len(m.outputs), append(m.outputs, output{name: name, spec: spec})
	}
}

// tableTensor returns the number of the tensor _table.
func (m *mix) tableTensor() int { return len(m.outputs) - 1 }

// outdatedBy is like entry.outdatedBy, for any of the tables.
func (m *mix) outdatedBy(err error) bool {
	return slices.ContainsFunc(m.parts, func(part mixPart) bool { return part.outdatedBy(err) })
}

func (m *mix) latest() *Program {
	tables := make([]*entry, len(m.parts))
	for i, part := range m.parts {
		tables[i] = part.latest()
	}
	return m.engine.newMix(m.of.name, tables).Program
}

// findInput takes _table, _priority if any table does, and whatever else every table's update takes.
func (m *mix) findInput(name string) (_ input, err error) {
	k := m.byName[name]
	if name == "_table" {
		return input{register: k, dtype: tensor.Int64, onHost: true}, nil
	}
	onHost := k < buffer.FirstField
	for i := range m.parts {
		part := &m.parts[i]
		c, refusal := part.rows.Input(buffer.Update, name)
		if err = refusal; name == "_priority" && err != nil {
			continue
		}
		if name == "_priority" || err != nil {
			break
		}
		if dtype, want := part.rows.Columns()[c].DType, m.outputs[k].spec.DType; dtype != want {
			return input{}, fault.Invalid.Errorf("%q is %s in %s, and %s in %s", name, want, m.parts[0].label(), dtype, part.label())
		}
		if err := m.checkForms(k, &m.parts[0], part); err != nil {
			return input{}, err
		}
		onHost = onHost || part.rows.ReadsOnHost(c)
	}
	return input{register: k, dtype: m.outputs[k].spec.DType, onHost: onHost}, err
}

// inputsOf fills in the tensors of a run that one table's update takes, and reports whether they would change anything.
func (m *mix) inputsOf(r *run, part *mixPart, in buffer.Batch) (changes bool) {
	for k, c := range part.columns {
		if r.registers[k].DType == 0 || c < 0 || c == buffer.PriorityColumn && !part.hasPriorities {
			continue
		}
		if changes = changes || c != buffer.IDColumn; in != nil {
			in[c] = r.registers[k]
		}
	}
	return changes
}

// lockForUpdate takes the write locks of the tables that a run's inputs change. checkDraws sees to the right that this needs.
func (m *mix) lockForUpdate(r *run) error {
	if !buffer.Batch(r.registers).Any() {
		return nil
	}
	ids, places := r.registers[buffer.IDColumn], r.registers[m.tableTensor()]
	if ids.DType == 0 || places.DType == 0 || len(ids.Shape) == 0 || !slices.Equal(places.Shape, ids.Shape[:1]) {
		return fault.Invalid.Errorf(`the update of a mix needs "_id", and "_table" with one number for each of its rows or windows`)
	}
	r.locks = slices.Clone(r.locks)
	for i := range m.parts {
		if part := &m.parts[i]; m.inputsOf(r, part, nil) {
			r.locks = r.locks.With(part.rows, buffer.Write)
		}
	}
	return nil
}

func (m *mix) run(r *run) error {
	clear(r.registers[len(m.outputs):])
	if err := m.update(r); err != nil {
		return err
	}
	return m.draw(r)
}

// update gives each table the run's inputs, with -1 for the ids of the others.
func (m *mix) update(r *run) error {
	if r.registers[buffer.IDColumn].DType == 0 {
		return nil
	}
	ids, err := device.Read[int64](&r.work, r.registers[buffer.IDColumn].Span)
	if err != nil {
		return err
	}
	places, err := device.Read[int](&r.work, r.registers[m.tableTensor()].Span)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(places, func(place int) bool { return place < 0 || place >= len(m.parts) }); i >= 0 {
		return fault.Invalid.Errorf(`"_table" holds %d, want 0 to %d`, places[i], len(m.parts)-1)
	}
	for i := range m.parts {
		part := &m.parts[i]
		both := r.blankOperands(2 * len(part.rows.Columns()))
		in, out := both[:len(both)/2], both[len(both)/2:]
		if !m.inputsOf(r, part, in) {
			continue
		}
		if in[buffer.IDColumn], err = r.integers(in[buffer.IDColumn].Shape, -1); err != nil {
			return err
		}
		own, length := elem.View[int64](in[buffer.IDColumn].Host), len(ids)/max(len(places), 1)
		for row, place := range places {
			if place == i {
				copy(own[row*length:], ids[row*length:(row+1)*length])
			}
		}
		if err := r.callTable(part.rows, buffer.Call{Op: buffer.Update, In: in, Discard: true, Mixed: true, Lost: r.lostIDs(part.rows), Out: out}, nil); err != nil {
			return err
		}
	}
	return nil
}

// blankOperands returns the run's operands, as so many absent tensors.
func (r *run) blankOperands(count int) []device.Array {
	r.operands = slices.Grow(r.operands[:0], count)[:count]
	clear(r.operands)
	return r.operands
}
