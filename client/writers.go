package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"strconv"
	"sync"
)

// writer is a name and a sequence number, by which the server recognises a repeated request.
// It remembers only a writer's latest seq, so a writer has one request in flight at a time.
//
// A seq that is skipped tells a restarted server that it has lost a request, so it counts by one from 0.
type writer struct {
	name string
	seq  int64
}

// writerPool lends each call a writer. It grows to the largest number of calls that ran at once.
type writerPool struct {
	mu    sync.Mutex
	idle  []writer
	acked writer // the request that was acknowledged last
}

// take returns a writer, and the parameter after if the last acknowledged request was another's. A stream's rows may go
// under any of the writers, so the server must also learn whether it has lost that one.
func (p *writerPool) take() (w writer, after string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		w, p.idle = p.idle[last], p.idle[:last]
	} else {
		w.name = rand.Text()
	}
	if p.acked.name != "" && p.acked.name != w.name {
		after = p.acked.name + ":" + strconv.FormatInt(p.acked.seq, 10)
	}
	return w, after
}

// put takes a writer back. A request that was ever in doubt has used its seq, since an attempt may still be on its way.
func (p *writerPool) put(w writer, result outcome) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if result == applied {
		p.acked = w
	}
	if result != notApplied {
		w.seq++
	}
	p.idle = append(p.idle, w)
}

// withdraw follows the refusal of a retry. An earlier attempt may still be on its way, and could take rows from a queue that
// nobody would get. So the refusal stands only once the server has closed the seq. If that comes too late, it fetches the reply.
func (c *Client) withdraw(ctx context.Context, w writer, r request, refusal error) (reply, error) {
	path := "/v1/writers/" + w.name + "/withdraw?seq=" + strconv.FormatInt(w.seq, 10)
	answer, err := c.send(ctx, request{method: http.MethodPost, path: path, mediaType: jsonType})
	var seq struct{ Applied bool }
	switch {
	case err != nil || json.Unmarshal(answer.body, &seq) != nil:
		return reply{outcome: inDoubt}, cmp.Or(ctx.Err(), doubtful(refusal))
	case !seq.Applied:
		return reply{outcome: refusedSoFar}, refusal
	}
	r.known = inDoubt // so that no refusal is reported
	return c.send(ctx, r)
}
