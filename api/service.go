package api

import (
	"encoding/json"
	"net/http"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

func (h *Handler) alive(w http.ResponseWriter, _ *http.Request) error {
	return h.writeJSON(w, http.StatusOK, map[string]string{"status": "alive"})
}

func (h *Handler) ready(w http.ResponseWriter, _ *http.Request) error {
	if err := h.checkReady(); err != nil {
		return err
	}
	return h.writeJSON(w, http.StatusOK, map[string]string{"status": "ready"})
}

func (h *Handler) checkReady() error {
	if h.started.Load() == nil {
		return fault.Unavailable.Errorf("the server is still restoring its state; its log shows the progress")
	}
	if err := h.config.Engine.Err(); err != nil {
		return fault.Unavailable.Errorf("the server needs a restart: %w", err)
	}
	return nil
}

func (h *Handler) listSources(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
	visible := slices.DeleteFunc(h.started.Load().statuses(), func(status any) bool { return h.permitSource(grant, status) != nil })
	return h.writeJSON(w, http.StatusOK, map[string]any{"sources": visible})
}

// permitSource checks that a token may read what a source feeds, since its last error can quote a record.
func (h *Handler) permitSource(grant *access.Grant, status any) error {
	refusal := grant.CheckAll(access.Read)
	if refusal == nil {
		return nil
	}
	var fed struct{ Table, Graph string }
	if text, err := json.Marshal(status); err != nil || json.Unmarshal(text, &fed) != nil {
		return refusal
	}
	if fed.Graph != "" && grant.Has(access.Read) {
		return h.config.Engine.Permit(grant, access.Describe, graph.Graph, fed.Graph)
	}
	if fed.Table != "" {
		return grant.Check(access.Read, access.Table, fed.Table)
	}
	return refusal
}

func (s *services) statuses() []any {
	all := []any{}
	if s.sources != nil {
		for _, name := range s.sources.Names() {
			if status, found := s.sources.Status(name); found {
				all = append(all, status)
			}
		}
	}
	return all
}

func (h *Handler) describeSource(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if sources := h.started.Load().sources; sources != nil {
		if status, found := sources.Status(nameOf(r)); found {
			if err := h.permitSource(grant, status); err != nil {
				return err
			}
			return h.writeJSON(w, http.StatusOK, status)
		}
	}
	return fault.NotFound.Errorf("no source %q; sources are set in the file that --config names", nameOf(r))
}

func (h *Handler) snapshot(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if err := grant.CheckAll(access.Manage); err != nil {
		return err
	}
	snapshots := h.started.Load().snapshots
	if snapshots == nil {
		return fault.Conflict.Errorf("this server has nowhere to keep a snapshot; start it with --data-dir")
	}
	result, err := snapshots.Snapshot(r.Context())
	if err != nil {
		return err
	}
	return h.writeJSON(w, http.StatusOK, result)
}
