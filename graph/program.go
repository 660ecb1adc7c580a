package graph

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Program is a compiled graph, or a route of a table or variable, which is a graph of one node.
// It is safe for concurrent use.
type Program struct {
	engine      *Engine
	label, verb string
	target      string // the two together, as a writer's last request names it
	of          *entry // the table, variable or graph
	mix         *mix   // nil unless it is one
	movesRows   bool   // it is a table's route that takes or gives tensors

	locks       buffer.Locks
	needs       []need
	steps       []step
	registers   []device.Array // as a run starts: constants, and nothing else
	outputs     []output
	writes      Writes
	appendsTo   []*buffer.Table // those with episodes
	grouped     []*entry        // the tables with groups that it appends to, or whose groups its inputs name
	namesGroups []*entry        // the latter
	held        int             // bytes that a graph keeps; see budget

	input    func(name string) (input, error)
	specs    func() map[string]tensor.Spec // of the inputs of a table's route or a graph
	required []string                      // the inputs of an append or a graph that no run can go without
	defaults fieldDefaults                 // of an append
	bound    func(r *run) error            // checks the inputs as a whole, once they are in their registers; may be nil
	params   buffer.ParamSet
	ownKept  bool // whether outputs that start with _ are given whatever fields= lists
	isAppend bool

	outputIndex   func() map[string]int // by name; built by the first request that lists fields
	changedEpochs func() string         // built by the first sequenced request

	ids       idTables // of a graph
	timelines atomic.Pointer[timelineList]
}

func newProgram(e *Engine, en *entry, verb string) *Program {
	p := &Program{engine: e, label: en.label(), verb: verb, target: verb + " of " + en.label(), of: en}
	p.outputIndex = sync.OnceValue(func() map[string]int {
		index := map[string]int{}
		for i, out := range p.outputs {
			index[out.name] = i
		}
		return index
	})
	p.changedEpochs = sync.OnceValue(p.listChangedEpochs)
	return p
}

// step is one node, compiled.
type step struct {
	id  string
	run func(*run) error
}

type input struct {
	register   int
	dtype      tensor.DType
	onHost     bool // whether the program is known to read it on the host
	followed   bool // whether monitoring reads it on the host, which is worth no wait of its own
	normalized bool // whether an append with no journal itself makes each of its bools 0 or 1
}

// output is part of the reply, unless a route leaves its register empty.
type output struct {
	name     string
	register int
	spec     tensor.Spec
	about    []int // the outputs of which it gives the lengths or the presence, and without which it is left out
}

// Request is the arguments of one run.
type Request struct {
	// Grant, unless nil, limits what the run may do. Each token has writers of its own.
	Grant  *access.Grant
	Inputs []tensor.Tensor
	// Shared are further inputs.
	Shared []SharedInput
	// Params are a route's parameters, such as n and beta, as text. A graph takes epoch.NAME for its tables and variables.
	Params map[string]string
	// Fields, unless nil, limits the outputs to these. A table's routes keep their _ tensors.
	Fields []string
	// Timeout is how long the run may wait for readiness.
	Timeout time.Duration
	// Seat, unless nil, is what the request holds while it waits.
	Seat Seat
	// Epoch, unless empty, must be that of the table or variable. With a dot and a timeline after it,
	// the request's ids and versions that a rewind has lost match nothing.
	Epoch string
	// Writer, unless empty, makes a run that changes state apply only if Seq is above that writer's last.
	Writer string
	Seq    int64
	// ForgetReply spares such a run the copy of its reply, so a repeat gets fault.AlreadyApplied. Its Seq may skip freely.
	ForgetReply bool
	// After, unless zero, is an earlier request of the client. If the engine lacks it, it has been rewound.
	After Acknowledged
	// AsJSON says that the outputs will be written as JSON, whose text the limit on a reply then bounds too.
	// It does not combine with Into.
	AsJSON bool
	// Into gets the outputs, if they all fit. It is only ever written, so another process may share it.
	// A sample's fields are gathered straight into it where it is on their table's device.
	Into device.Span
	// IDsOnHost gives a sample's _id its Data, even if a GPU could make the ids straight in Into.
	IDsOnHost bool
}

// Acknowledged names a request that was answered with success.
type Acknowledged struct {
	Writer string
	Seq    int64
}

// Result is what a committed run gave.
type Result struct {
	Outputs []tensor.Tensor
	// Placed says that the outputs are in the request's Into. Those that were gathered there have no Data.
	Placed bool
	// Offsets is where each output starts in Into, or would have: in order, each at the next multiple
	// of 64 bytes. Size is where the last one ends.
	Offsets []int
	Size    int

	run *run
}

// Program returns the program that ran, which may have replaced the one that was asked.
func (r *Result) Program() *Program { return r.run.program }

// UsesGPU reports whether Wait may have to wait for a GPU.
func (r *Result) UsesGPU() bool { return r.run.work.UsesGPU() }

// Wait completes the result of Start. It must be called at most once. If it fails, the engine has stopped.
func (r *Result) Wait() error {
	if err := r.run.complete(); err != nil {
		return err
	}
	return r.run.place()
}

// Release ends the life of the outputs, and the run's use of its inputs. It must be called once.
func (r *Result) Release() { r.run.release() }

// Input returns the dtype of an input, or an error that says why there is none of that name.
func (p *Program) Input(name string) (tensor.DType, error) {
	in, err := p.input(name)
	return in.dtype, err
}

// Run runs the program as one transaction, trying again while it is not ready and has time left.
// If it fails, also because ctx has ended, it has changed nothing, unless the engine has stopped.
func (p *Program) Run(ctx context.Context, request Request) (*Result, error) {
	result, err := p.Start(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := result.Wait(); err != nil {
		result.Release()
		return nil, err
	}
	return result, nil
}

// Start is Run up to the commit: later runs see the effects, but the result is of no use until its Wait.
// Runs that are started together and then waited for share one wait for their GPU.
func (p *Program) Start(ctx context.Context, request Request) (*Result, error) {
	var began time.Time
	if request.Timeout > 0 {
		began = time.Now()
	}
	asked, timeout := p, request.Timeout
	for {
		result, err := p.start(ctx, &request, asked)
		if !p.of.outdatedBy(err) && (p.mix == nil || !p.mix.outdatedBy(err)) {
			return result, err
		}
		if p = p.Latest(); timeout > 0 {
			request.Timeout = max(0, timeout-time.Since(began))
		}
	}
}

// start is Start on one program, which is the one that the request asked for or has replaced it.
func (p *Program) start(ctx context.Context, request *Request, asked *Program) (*Result, error) {
	r := p.engine.newRun(ctx, p)
	err := r.accept(request)
	if p != asked {
		r.forgetRestored(asked)
	}
	if err == nil {
		err = r.watchForRewind(request.After)
	}
	if err == nil {
		if err = r.execute(request.Timeout, r.produce); r.keepsReply && !r.sequenced {
			r.reserveSeq(err)
		}
	}
	if err != nil {
		r.release()
		return nil, err
	}
	return &r.result, nil
}

// accept checks a request and sets the run up for it.
func (r *run) accept(request *Request) error {
	p := r.program
	if err := p.Permit(request.Grant); err != nil {
		return err
	}
	if request.Epoch != "" && p.mix == nil {
		if p.of.kind == Graph {
			return fault.Invalid.Errorf("a run of %s takes no epoch of its own; give epoch.NAME for a table or variable that it uses", p.label)
		}
		if err := r.acceptEpoch(p.of, request.Epoch); err != nil {
			return err
		}
	}
	if request.Writer != "" {
		if err := schema.CheckName("writer", request.Writer); err != nil {
			return err
		}
		r.writer, r.seq, r.keepsReply = request.Writer, request.Seq, !request.ForgetReply
	}
	r.grant, r.asJSON, r.into, r.shared = request.Grant, request.AsJSON, request.Into, request.Shared
	r.seat, r.idsOnHost = request.Seat, request.IDsOnHost
	if p.mix != nil {
		if err := p.mix.accept(r, request); err != nil {
			return err
		}
	} else if err := cmp.Or(r.parseParams(request.Params), r.choose(request.Fields)); err != nil {
		return err
	}
	return r.bind(request.Inputs)
}

func (r *run) parseParams(query map[string]string) error {
	set, verb := &r.program.params, r.program.verb
	given := func(name string) bool { _, ok := query[name]; return ok }
	r.params = set.DefaultsFor(given)
	for name, text := range query {
		if used, isEpoch := strings.CutPrefix(name, epochPrefix); isEpoch && r.program.of.kind == Graph {
			if err := r.acceptNamedEpoch(used, text); err != nil {
				return err
			}
			continue
		}
		if _, known := set.ByName[name]; !known {
			return fault.Invalid.Errorf("unknown parameter %.100q; those of %s itself are: %s", name, verb, listKeys(set.ByName))
		}
		if err := set.Set(&r.params, name, text); err != nil {
			return err
		}
	}
	if set.Required != "" && !given(set.Required) {
		return fault.Invalid.Errorf("%s needs the parameter %q", verb, set.Required)
	}
	return set.CheckNeeds(given)
}

// choose marks the outputs that a request's list of fields leaves out.
func (r *run) choose(fields []string) error {
	p := r.program
	r.omit = slices.Grow(r.omit[:0], len(p.outputs))[:len(p.outputs)]
	if clear(r.omit); fields == nil {
		return nil
	}
	for i, out := range p.outputs {
		r.omit[i] = !p.ownKept || !strings.HasPrefix(out.name, "_") || out.about != nil
	}
	for _, name := range fields {
		i, found := p.outputIndex()[name]
		if !found {
			return fault.Invalid.Errorf("fields: %s gives no tensor %.300q", p.label, name)
		}
		r.omit[i] = false
	}
	for i := range p.outputs {
		for _, field := range p.outputs[i].about {
			r.omit[i] = r.omit[i] && r.omit[field]
		}
	}
	return nil
}

// bind resets the registers, and puts the inputs in theirs.
func (r *run) bind(inputs []tensor.Tensor) error {
	p := r.program
	r.registers = append(r.registers[:0], p.registers...)
	for _, t := range inputs {
		if err := r.bindInput(t.Name, device.Array{DType: t.DType, Shape: t.Shape, Span: device.HostSpan(t.Data)}, false); err != nil {
			return err
		}
	}
	for _, shared := range r.shared {
		if err := r.bindInput(shared.Name, shared.Array, true); err != nil {
			return err
		}
	}
	if p.bound == nil {
		return nil
	}
	return p.bound(r)
}

func (r *run) bindInput(name string, a device.Array, anyDType bool) error {
	p := r.program
	in, err := p.input(name)
	if err != nil {
		return err
	}
	if a.DType != in.dtype && !anyDType {
		return fault.Invalid.Errorf("%s: %q is %s, want %s", p.label, name, a.DType, in.dtype)
	}
	if size, ok := (tensor.Spec{DType: a.DType, Shape: a.Shape}).Size(); !ok || size != a.Size {
		return fault.Invalid.Errorf("%s: %q has %d bytes, which is not %s %v", p.label, name, a.Size, a.DType, a.Shape)
	}
	if r.registers[in.register].DType != 0 {
		return fault.Invalid.Errorf("%s: %q is given twice", p.label, name)
	}
	r.registers[in.register] = a
	return nil
}
