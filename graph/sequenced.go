package graph

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/retry"
	"github.com/replayring/replayring/tensor"
)

// A run is sequenced if it has a writer and may change state. It then applies at most once.

func (r *run) writerKey() retry.Key { return retry.Key{Token: r.grant.Name(), Writer: r.writer} }

// appliedRequest describes a sequenced run that is about to commit.
func (r *run) appliedRequest() retry.AppliedRequest {
	a := retry.AppliedRequest{Seq: r.seq, Target: r.program.target, Rows: retry.NoRows}
	if r.program.isAppend {
		ids := elem.View[int64](r.result.Outputs[0].Data)
		if a.Rows = int64(len(ids)); a.Rows > 0 {
			a.FirstID = ids[0]
		}
	}
	return a
}

// cachedReply reports whether the run repeats its writer's last request, and if so gives it the first reply.
func (r *run) cachedReply() (repeats bool, err error) {
	last, reply, repeats, err := r.engine.writers.Find(r.writerKey(), r.seq, r.program.target)
	if !repeats {
		return false, err
	}
	if r.position = last.Position; reply != nil {
		if err := r.work.Charge(reply.Bytes()); err != nil {
			return false, err
		}
		r.result.Outputs = reply.Clone()
		return true, r.checkText()
	}
	ids, err := device.Scratch[int64](&r.work, int(last.Rows))
	for i := range ids {
		ids[i] = last.FirstID + int64(i)
	}
	r.result.Outputs = append(r.result.Outputs[:0], tensor.Tensor{Name: "_id", DType: tensor.Int64, Shape: []int{len(ids)}, Data: elem.Bytes(ids)})
	return true, err
}
