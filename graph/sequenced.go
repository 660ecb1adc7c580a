package graph

import (
	"errors"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/retry"
	"github.com/replayring/replayring/tensor"
)

// A run is sequenced if it has a writer and may change state. It then applies at most once.

func (r *run) writerKey() retry.Key { return retry.Key{Token: r.grant.Name(), Writer: r.writer} }

// HasApplied reports whether a writer's request with this seq, or a later one, has been applied.
func (e *Engine) HasApplied(grant *access.Grant, writer string, seq int64) bool {
	return e.writers.HasApplied(retry.Key{Token: grant.Name(), Writer: writer}, seq)
}

// Withdraw is like HasApplied, and also keeps an attempt that is still on its way from being applied.
func (e *Engine) Withdraw(grant *access.Grant, writer string, seq int64) (applied bool) {
	return e.writers.Withdraw(retry.Key{Token: grant.Name(), Writer: writer}, seq)
}

func (p *Program) retryTarget() retry.Target {
	return retry.Target{Route: p.target, Epochs: p.changedEpochs()}
}

// listChangedEpochs returns the Epochs of the program's retry.Target. One that writes nothing may yet draw from a queue.
func (p *Program) listChangedEpochs() string {
	if p.of.resource != nil {
		return p.of.epoch
	}
	epochs := slices.Clone(p.writes.Epochs)
	if len(epochs) == 0 {
		for _, en := range p.of.uses {
			epochs = append(epochs, en.epoch)
		}
	}
	return strings.Join(epochs, " ")
}

// hasRunOfIDs reports whether the reply is only ids that follow each other, as that of an append which refused no row is.
func (r *run) hasRunOfIDs() bool { return r.program.isAppend && !r.tx.Unrepeatable() }

// appliedRequest describes a sequenced run that is about to commit.
func (r *run) appliedRequest() retry.AppliedRequest {
	a := retry.AppliedRequest{Seq: r.seq, Target: r.program.retryTarget(), Rows: retry.NoRows, Feeds: len(r.program.appendsTo) > 0}
	a.StoresReply = r.keepsReply && r.tx.Unrepeatable()
	if r.hasRunOfIDs() {
		ids := elem.View[int64](r.result.Outputs[0].Data)
		if a.Rows = int64(len(ids)); a.Rows > 0 {
			a.FirstID = ids[0]
		}
	}
	return a
}

// cachedReply reports whether the run repeats its writer's last request, and if so gives it the first reply.
func (r *run) cachedReply() (repeats bool, err error) {
	last, reply, repeats, err := r.engine.writers.Find(r.writerKey(), r.seq, r.program.retryTarget())
	if !repeats {
		return false, err
	}
	// A lack of memory must not pass for not_ready, from which a client learns that nothing was applied.
	if err = r.repeatReply(last, reply); errors.Is(err, fault.NotReady) {
		err = fault.Unavailable.Errorf("seq %d of writer %q was applied; ask again for its reply: %s", r.seq, r.writer, err.Error())
	}
	return true, err
}

func (r *run) repeatReply(last retry.AppliedRequest, reply *retry.Reply) error {
	if r.position = last.Position; reply != nil {
		if err := r.work.Charge(reply.Bytes()); err != nil {
			return err
		}
		r.result.Outputs = reply.Clone()
		return r.checkText()
	}
	ids, err := device.Scratch[int64](&r.work, int(last.Rows))
	for i := range ids {
		ids[i] = last.FirstID + int64(i)
	}
	r.result.Outputs = append(r.result.Outputs[:0], tensor.Tensor{Name: "_id", DType: tensor.Int64, Shape: []int{len(ids)}, Data: elem.Bytes(ids)})
	return err
}
