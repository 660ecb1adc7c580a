package graph

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// The verbs of weights. Their bytes go as a stream, outside the transaction, so they run only through
// [Program.Publish] and [Program.Fetch].
const (
	Publish = "publish"
	Fetch   = "fetch"
)

// Verb returns the operation of a route, or "run".
func (p *Program) Verb() string { return p.verb }

// transfer is what Publish or Fetch shares with its transaction. It travels in the run's context.
type transfer struct {
	draft     *buffer.Draft // to publish; nil until it has been received
	pinned    *buffer.Pinned
	interrupt func()
}

type transferKey struct{}

func (r *run) transfer() (*transfer, error) {
	t, found := r.ctx.Value(transferKey{}).(*transfer)
	if !found {
		return nil, fault.Invalid.Errorf("the %s needs an HTTP request, or a session's stream", r.program.target)
	}
	if r.omit[0] {
		return nil, fault.Invalid.Errorf("the %s moves all the tensors, so it takes no parameter fields", r.program.target)
	}
	return t, nil
}

// errNoDraft ends a publishing transaction that has found no other reason to refuse.
var errNoDraft = errors.New("the version has not been received")

// anyVersion is the if_version of a publish that has none.
const anyVersion = buffer.NoVersion - 1

func (e *Engine) weightsRoutes(en *entry, w *buffer.Weights) map[string]*Program {
	// Each route gives only _version, which its step returns.
	route := func(verb string, lock buffer.Access, right access.Right, params buffer.ParamSet, step func(r *run, version int64) (int64, error)) *Program {
		p := e.route(en, verb, lock, right, func(r *run) error {
			version, err := step(r, r.tx.WeightsVersion(w))
			if err == nil {
				r.registers[0], err = r.integers(nil, version)
			}
			return err
		})
		p.params, p.registers, p.outputs = params, make([]device.Array, 1), []output{{name: "_version"}}
		return p
	}
	after, ifVersion := buffer.VersionParams("after", buffer.NoVersion), buffer.VersionParams("if_version", buffer.NoVersion)
	ifVersion.Defaults.Version = anyVersion
	anyAfter := after
	anyAfter.Defaults.Version = anyVersion

	get := route("get", buffer.Read, access.Read, anyAfter, func(r *run, version int64) (int64, error) {
		return version, r.checkAfter(w, version)
	})
	fetch := route(Fetch, buffer.Read, access.Read, after, func(r *run, version int64) (int64, error) {
		t, err := r.transfer()
		if err != nil {
			return 0, err
		}
		if version == buffer.NoVersion {
			return 0, fault.NotReady.Errorf("%s has no value yet", en.label())
		}
		if err := r.checkAfter(w, version); err != nil {
			return 0, err
		}
		t.unpin() // that of an earlier attempt
		t.pinned, err = r.tx.Pin(w, t.interrupt)
		return version, err
	})
	publish := route(Publish, buffer.Write, access.Change, ifVersion, func(r *run, version int64) (int64, error) {
		t, err := r.transfer()
		if err == nil && r.params.Version != anyVersion {
			err = r.checkIfVersion(w, version)
		}
		if err != nil || t.draft == nil {
			return 0, cmp.Or(err, errNoDraft)
		}
		return version + 1, r.tx.Publish(w, t.draft)
	})
	return map[string]*Program{"get": get, Fetch: fetch, Publish: publish,
		"assign": e.refusingRoute(en, "assign", access.Change, "holds weights, so use publish")}
}

func (t *transfer) unpin() {
	if t.pinned != nil {
		t.pinned.Release()
		t.pinned = nil
	}
}

// Fetch runs a program of the verb [Fetch], and returns the version that it has pinned. The caller must release both results.
// If a publisher takes that version's memory away, it calls interrupt, which must make the caller's Write fail.
func (p *Program) Fetch(ctx context.Context, request Request, interrupt func()) (*Result, *buffer.Pinned, error) {
	t := &transfer{interrupt: interrupt}
	result, err := p.Run(context.WithValue(ctx, transferKey{}, t), request)
	if err != nil {
		t.unpin()
		return nil, nil, err
	}
	return result, t.pinned, nil
}

// Publish is Start for a program of the verb [Publish], and a safetensors file. It leaves the file unread if the request is a repeat,
// or would be refused anyway. If the file stalls and its memory is needed, it calls interrupt, which must make a Read fail.
func (p *Program) Publish(ctx context.Context, request Request, file io.Reader, interrupt func()) (*Result, error) {
	t := &transfer{}
	ctx, request.Timeout = context.WithValue(ctx, transferKey{}, t), 0
	result, err := p.Start(ctx, request)
	if !errors.Is(err, errNoDraft) {
		return result, err
	}
	if w, isWeights := p.of.resource.(*buffer.Weights); !isWeights {
		err = fault.NotFound // the run has moved on to a replacement
	} else if t.draft, err = w.Receive(file, interrupt); err == nil {
		result, err = p.commitDraft(ctx, request, t.draft)
		t.draft.Release()
	}
	if p.of.outdatedBy(err) {
		return nil, fault.NotReady.Errorf("%s was replaced while this version was being sent; send it again", p.label)
	}
	return result, err
}

// syncEveryParts bounds how far a publisher runs ahead of the disk. A long backlog would hold up the replies to all other changes.
const syncEveryParts = 64

// commitDraft is Start, once the journal has the draft's bytes.
func (p *Program) commitDraft(ctx context.Context, request Request, draft *buffer.Draft) (result *Result, err error) {
	e, parts := p.engine, 0
	if e.journal == nil {
		return p.Start(ctx, request)
	}
	record := func(part effect.Change) error {
		_, err := e.record(&effect.Set{Changes: []effect.Change{part}})
		if parts++; err == nil && parts%syncEveryParts == 0 {
			err = e.Sync()
		}
		return cmp.Or(err, ctx.Err())
	}
	err = draft.Log(ctx, record, func() error {
		result, err = p.Start(ctx, request)
		return err
	})
	return result, err
}
