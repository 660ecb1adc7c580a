package client_test

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/replayring/replayring/client"
)

func TestRewindSendsItsPositionAndPartitions(t *testing.T) {
	c := connect(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { must(w.Write(must(io.ReadAll(r.Body)))) }))
	for want, to := range map[string]client.Position{
		`{"offset":0`:                      client.AtOffset(0),
		`{"offset":"earliest"`:             client.Earliest(),
		`{"offset":"latest"`:               client.Latest(),
		`{"time":"1970-01-01T00:00:01.5Z"`: client.AtTime(time.UnixMilli(1500).UTC()),
	} {
		if got := must(c.Rewind(t.Context(), "s", to, 0, 2)).JSON; string(got) != want+`,"partitions":[0,2]}` {
			t.Errorf("sent %s, want it to start with %s", got, want)
		}
	}
}

func TestARewindThatMayHaveBeenAppliedIsNotSentAgain(t *testing.T) {
	for name, c := range map[string]struct {
		answer  func(http.ResponseWriter)
		inDoubt bool
	}{
		"a lost reply":    {func(http.ResponseWriter) { panic(http.ErrAbortHandler) }, true},
		"a proxy's error": {func(w http.ResponseWriter) { http.Error(w, "timeout", http.StatusGatewayTimeout) }, true},
		"no broker": {func(w http.ResponseWriter) {
			http.Error(w, `{"code": "unavailable", "detail": "no broker"}`, http.StatusServiceUnavailable)
		}, false},
	} {
		var attempts atomic.Int32
		server := connect(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			attempts.Add(1)
			c.answer(w)
		}))
		_, err := server.Rewind(t.Context(), "s", client.Earliest())
		if refused(t, err, client.Unavailable, ""); attempts.Load() != 1 || strings.Contains(err.Error(), "may have been applied") != c.inDoubt {
			t.Errorf("%s: got %v after %d attempts", name, err, attempts.Load())
		}
	}
}
