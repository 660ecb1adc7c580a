package api

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/store"
)

// maxStreams bounds the checkpoints and restores that run at once, since each takes some MiB of its own.
const maxStreams = 16

// checkpointFailed ends a checkpoint that fails after its status has been sent. It follows the problem and its length.
const checkpointFailed = "RRINGERR"

func (h *Handler) checkpoint(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	only, err := h.readSelection(w, r)
	if err != nil {
		return err
	}
	if err := h.beginStream(); err != nil {
		return err
	}
	defer h.streams.Add(-1)
	began, reply := time.Now(), h.streamedReply(w)
	err = store.WriteCheckpoint(r.Context(), reply, h.config.Engine, grant, only)
	if err == nil {
		h.config.Logger.Info("sent a checkpoint", "bytes", reply.bytes, "seconds", time.Since(began).Seconds(), "client", r.RemoteAddr)
	}
	if err == nil || !reply.began {
		return err
	}
	h.config.Logger.Warn("a checkpoint failed", "bytes", reply.bytes, "client", r.RemoteAddr, "error", err)
	text, _ := json.Marshal(newProblem(statuses[fault.CodeOf(err)], err)) // strings and a number always marshal
	if _, lost := reply.Write(append(binary.LittleEndian.AppendUint64(text, uint64(len(text))), checkpointFailed...)); lost == nil {
		_ = http.NewResponseController(w).Flush()
	}
	return brokenReply{err}
}

// readSelection returns nil, which stands for everything, if there is no body.
func (h *Handler) readSelection(w http.ResponseWriter, r *http.Request) (*graph.Selection, error) {
	text, err := h.readText(w, r)
	if err != nil {
		return nil, err
	}
	defer text.release()
	if _, err := onlyParams(r); err != nil || len(bytes.TrimSpace(text.bytes)) == 0 {
		return nil, err
	}
	const largest = 4 << 20 // of the lists as text, which take several times that once decoded
	if len(text.bytes) > largest {
		return nil, fault.TooLarge.Errorf("the lists of names have %d bytes, and the limit is %d; send no body to save everything", len(text.bytes), largest)
	}
	var only graph.Selection
	if err := schema.Decode(text.bytes, &only); err != nil {
		return nil, err
	}
	if only.Tables == nil && only.Variables == nil { // so that {} never saves nothing in silence
		return nil, nil
	}
	return &only, nil
}

func (h *Handler) beginStream() error {
	if h.streams.Add(1) > maxStreams {
		h.streams.Add(-1)
		return fault.NotReady.Errorf("%d checkpoints and restores are running, which is the limit", maxStreams)
	}
	return nil
}

func (h *Handler) restore(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	options, err := restoreOptions(r)
	if err != nil {
		return err
	}
	restoration, err := h.config.Engine.NewRestoration(r.Context(), grant, options)
	if err != nil {
		return err
	}
	defer restoration.Close()
	if err := h.beginStream(); err != nil {
		return err
	}
	defer h.streams.Add(-1)
	began, body := time.Now(), h.streamedBody(w, r)
	if err := store.ReadCheckpoint(body, restoration); err != nil {
		return err
	}
	restored, err := h.publishRestored(restoration)
	if err != nil {
		return err
	}
	if !options.Check {
		h.config.Logger.Info("restored a checkpoint", "tables", restored.Tables, "variables", len(restored.Variables),
			"graphs", len(restored.Graphs), "bytes", body.bytes, "seconds", time.Since(began).Seconds())
	}
	return h.writeJSON(w, http.StatusOK, restored)
}

func (h *Handler) publishRestored(restoration *graph.Restoration) (graph.Restored, error) {
	h.defining.Lock()
	defer h.defining.Unlock()
	return restoration.Publish()
}

func restoreOptions(r *http.Request) (options graph.RestoreOptions, err error) {
	params, err := onlyParams(r, "replace", "check", "table")
	flag := func(name string) bool {
		if text := cmp.Or(params[name], "false"); text != "true" && text != "false" {
			err = errors.Join(err, fault.Invalid.Errorf("%s is %.40q, want true or false", name, text))
		}
		return params[name] == "true"
	}
	options = graph.RestoreOptions{Replace: flag("replace"), Check: flag("check"), Table: params["table"]}
	if name, given := params["table"]; given && err == nil {
		err = schema.CheckName("table", name)
	}
	return options, cmp.Or(err, checkUnencoded(r, "a checkpoint"))
}

// answeringEarly sends a reply as soon as there is one, and then reads what is left of the body, within its deadline.
// So a client that watches for a refusal can stop sending, and one that reads only after sending still gets it.
func answeringEarly(next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		controller := http.NewResponseController(w)
		_ = controller.EnableFullDuplex()     // this fails only for a writer with no connection under it
		w.Header().Set("Connection", "close") // since the body may never end
		next(w, r)
		if controller.Flush() == nil {
			_, _ = io.Copy(io.Discard, r.Body)
		}
	}
}
