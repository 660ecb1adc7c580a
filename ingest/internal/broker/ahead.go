package broker

import (
	"context"

	"github.com/twmb/franz-go/pkg/kbin"
)

// fetchAhead is the next fetch of a backlog, which crosses the network while the last one is being checked and parsed.
type fetchAhead struct {
	leader *leader
	offset int64
	cancel context.CancelFunc
	done   chan struct{}

	// Once done.
	reply *partitionReply
	err   error
}

// request returns the reply to a fetch, which may have been asked for already. If the partition has more than that
// reply and q allows, it asks for what follows.
func (r *Reader) request(ctx context.Context, q fetchParams) (reply *partitionReply, err error) {
	if a := r.ahead; a != nil && q.ahead && a.leader == r.leader && a.offset == q.offset {
		<-a.done
		a.cancel()
		reply, err, r.ahead = a.reply, a.err, nil
	} else {
		r.Close()
		reply, err = r.client.fetch(ctx, r.leader, q)
	}
	if err != nil || !q.ahead {
		return reply, err
	}
	if next := reply.end(); next > q.offset && next < reply.stable {
		a := &fetchAhead{leader: r.leader, offset: next, done: make(chan struct{})}
		ctx, a.cancel = context.WithCancel(ctx)
		r.ahead, q.offset = a, next
		go func() {
			defer close(a.done)
			a.reply, a.err = r.client.fetch(ctx, a.leader, q)
		}()
	}
	return reply, nil
}

// Close ends any fetch that the reader has under way. It must come before the client's Close.
func (r *Reader) Close() {
	if a := r.ahead; a != nil {
		a.cancel()
		<-a.done
		r.ahead = nil
	}
}

// end returns the offset after the reply's last whole batch, going by their unchecked headers. It is 0 if that is not known.
func (p *partitionReply) end() (next int64) {
	for in := (kbin.Reader{Src: p.batches}); ; {
		first := in.Int64()
		body := kbin.Reader{Src: in.Span(int(in.Int32()))}
		body.Span(4) // the leader's epoch
		format := body.Int8()
		body.Span(4 + 2) // the checksum and the attributes
		last := first + int64(body.Int32())
		if !body.Ok() || format != 2 {
			return next
		}
		next = last + 1
	}
}
