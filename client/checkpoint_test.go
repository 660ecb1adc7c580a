package client_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/replayring/replayring/client"
)

func TestARestoreTakesATableBack(t *testing.T) {
	c, ctx := connect(t, newHandler("")), t.Context()
	must(c.Define(ctx, client.Table, "t", ring))
	must(c.Define(ctx, client.Table, "other", ring))
	must(c.Append(ctx, "t", column(1, 2)))
	var saved bytes.Buffer
	size := must(c.Checkpoint(ctx, &saved, &client.Selection{Tables: []string{"t"}}))
	must(c.Append(ctx, "t", column(3)))
	file := bytes.NewReader(saved.Bytes())

	refused(t, second(c.Restore(ctx, file, size, client.RestoreOptions{})), client.Conflict, "replace")
	refused(t, second(c.Restore(ctx, file, size-1, client.RestoreOptions{Replace: true})), client.Malformed, "checkpoint")
	must(c.Restore(ctx, file, size, client.RestoreOptions{Replace: true, Check: true}))
	holds[int64](t, must(c.Scan(ctx, "t")), "x", 1, 2, 3)
	if restored := must(c.Restore(ctx, file, size, client.RestoreOptions{Replace: true})); !slices.Equal(restored.Tables, []string{"t"}) {
		t.Errorf("restored %+v", restored)
	}
	holds[int64](t, must(c.Scan(ctx, "t")), "x", 1, 2)
}

// cutShort passes on only the first bytes of a reply, which then ends as if it were whole.
type cutShort struct {
	http.ResponseWriter
	left int
}

func (c *cutShort) Write(p []byte) (int, error) {
	n, _ := c.ResponseWriter.Write(p[:min(len(p), c.left)])
	c.left -= n
	return len(p), nil
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestACheckpointThatFailsSaysWhy(t *testing.T) {
	handler, ctx := newHandler(""), t.Context()
	c := connect(t, handler)
	cutting := connect(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handler.ServeHTTP(&cutShort{w, 100}, r) }))
	refused(t, second(cutting.Checkpoint(ctx, io.Discard, nil)), client.Unavailable, "broke off after 100 bytes")

	full := errors.New("full")
	if _, err := c.Checkpoint(ctx, writerFunc(func([]byte) (int, error) { return 0, full }), nil); !errors.Is(err, full) {
		t.Errorf("got %v, want the writer's error", err)
	}

	const rows = 5 << 20 // more than the sockets hold
	must(c.Define(ctx, client.Table, "big", `{"capacity": 5242880, "fields": {"x": {"dtype": "int64"}}}`))
	must(c.Append(ctx, "big", column(make([]int64, rows)...)))
	deleting := writerFunc(func(p []byte) (int, error) {
		if err := c.Delete(ctx, client.Table, "big"); err != nil && !errors.Is(err, client.NotFound) {
			return 0, err
		}
		return len(p), nil
	})
	refused(t, second(c.Checkpoint(ctx, deleting, nil)), client.Conflict, `"big"`)
}
