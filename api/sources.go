package api

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Sources are the Kafka sources. A status marshals to JSON.
type Sources interface {
	Names() []string
	Status(name string) (status any, found bool)
	Rewind(ctx context.Context, name string, to schema.SourceRewind) error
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

func (h *Handler) listSources(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
	visible := slices.DeleteFunc(h.started.Load().statuses(), func(status any) bool { return h.permitSource(grant, status) != nil })
	return h.writeJSON(w, http.StatusOK, map[string]any{"sources": visible})
}

func (h *Handler) describeSource(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	status, err := h.findSource(grant, nameOf(r))
	if err != nil {
		return err
	}
	return h.writeJSON(w, http.StatusOK, status)
}

func (h *Handler) rewindSource(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	text, err := h.readText(w, r)
	if err != nil {
		return err
	}
	defer text.release()
	if !grant.Has(access.Manage) {
		return grant.Lacks(access.Manage, "rewind a source")
	}
	if _, err := h.findSource(grant, nameOf(r)); err != nil { // an admin manages all that it may read
		return err
	}
	if _, err := onlyParams(r); err != nil {
		return err
	}
	to, err := schema.ParseSourceRewind(text.bytes)
	if err != nil {
		return err
	}
	if err := h.started.Load().sources.Rewind(r.Context(), nameOf(r), to); err != nil {
		return err
	}
	return h.describeSource(w, r, grant)
}

// findSource returns the status of a source that a token may see.
func (h *Handler) findSource(grant *access.Grant, name string) (any, error) {
	if sources := h.started.Load().sources; sources != nil {
		if status, found := sources.Status(name); found {
			return status, h.permitSource(grant, status)
		}
	}
	return nil, fault.NotFound.Errorf("no source %q; sources are set in the file that --config names", name)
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
