package offline

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

func TestAnExportOutlastsARestartButNotARewind(t *testing.T) {
	for lost, want := range []error{nil, fault.Conflict} {
		var handler atomic.Pointer[api.Handler]
		start := func(sets []*effect.Set) *graphtest.Journal {
			rig := graphtest.New(t)
			journal, h := rig.Restore(sets...), api.New(api.Config{Engine: rig.Engine, Logger: slog.New(slog.DiscardHandler)})
			h.Start(nil, nil)
			handler.Store(h)
			return journal
		}
		journal := start(nil)
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handler.Load().ServeHTTP(w, r) }))
		t.Cleanup(server.Close)
		ctx, c, folder := t.Context(), must(client.New(server.URL, client.Options{})), t.TempDir()
		fields := map[string]tensor.Spec{"x": {DType: tensor.Uint8, Shape: []int{wide}}}
		must(c.Define(ctx, client.Table, "t", schema.Encode(map[string]any{"capacity": 4, "fields": fields})))
		for range 3 {
			must(c.Append(ctx, "t", rowsOf(1, wide)))
		}
		_, err := Export{Server: c, Table: "t", Path: filepath.Join(folder, "a.safetensors"), Progress: func(_ string, done, _ int) {
			if done == 1 {
				start(journal.Sets[:len(journal.Sets)-lost])
				must(c.Append(ctx, "t", rowsOf(1, wide)))
			}
		}}.Run(ctx)
		if files := len(must(os.ReadDir(folder))); !errors.Is(err, want) || files != 1-lost {
			t.Errorf("with %d rows lost: got %v and %d files, want %v", lost, err, files, want)
		}
	}
}
