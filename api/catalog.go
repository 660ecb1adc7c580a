package api

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/textfile"
)

func (h *Handler) list(kind graph.Kind) grantedRoute {
	return func(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
		descriptions, listing := []json.RawMessage{}, &body{pool: &h.buffers}
		defer listing.release()
		for _, name := range h.config.Engine.Names(kind) {
			if h.config.Engine.Permit(grant, access.Describe, kind, name) != nil {
				continue
			}
			description, err := h.config.Engine.Describe(kind, name)
			if errors.Is(err, fault.NotFound) {
				continue // removed meanwhile
			} else if err != nil {
				return err
			}
			if err := h.growListing(listing, description); err != nil {
				return err
			}
			descriptions = append(descriptions, description.JSON)
		}
		return h.writeJSON(w, http.StatusOK, map[string]any{plural(kind): descriptions})
	}
}

func (h *Handler) describe(kind graph.Kind) grantedRoute {
	return func(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
		description, err := h.find(w, r, grant, access.Describe, kind)
		if err != nil {
			return err
		}
		return h.writeDescription(w, http.StatusOK, description)
	}
}

func (h *Handler) define(kind graph.Kind) grantedRoute {
	return func(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
		definition, err := h.readText(w, r)
		if err != nil {
			return err
		}
		defer definition.release()
		if _, err := onlyParams(r); err != nil {
			return err
		}
		status, name := http.StatusOK, nameOf(r)
		description, err := h.change(kind, name, func() error {
			created, err := h.config.Engine.DefineAs(grant, kind, name, definition.bytes)
			if created {
				status = http.StatusCreated
				h.config.Logger.Info("created", "kind", kind, "name", name)
			}
			return err
		})
		if err != nil {
			return err
		}
		return h.writeDescription(w, status, description)
	}
}

func (h *Handler) tune(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	patch, err := h.readText(w, r)
	if err != nil {
		return err
	}
	defer patch.release()
	description, err := h.change(graph.Table, nameOf(r), func() error {
		if _, err := h.find(w, r, grant, access.Manage, graph.Table); err != nil {
			return err
		}
		return h.config.Engine.Tune(nameOf(r), patch.bytes)
	})
	if err != nil {
		return err
	}
	return h.writeDescription(w, http.StatusOK, description)
}

func (h *Handler) remove(kind graph.Kind) grantedRoute {
	return func(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
		h.defining.Lock()
		defer h.defining.Unlock()
		if _, err := h.find(w, r, grant, access.Manage, kind); err != nil {
			return err
		}
		if err := h.config.Engine.Remove(kind, nameOf(r)); err != nil {
			return err
		}
		h.config.Logger.Info("removed", "kind", kind, "name", nameOf(r))
		h.beginReply(w)
		w.WriteHeader(http.StatusNoContent) // sent after the handler returns, so a slow client holds no lock
		return nil
	}
}

// change applies a change to a definition, and describes the outcome.
func (h *Handler) change(kind graph.Kind, name string, apply func() error) (graph.Description, error) {
	h.defining.Lock()
	defer h.defining.Unlock()
	if err := apply(); err != nil {
		return graph.Description{}, err
	}
	return h.config.Engine.Describe(kind, name)
}

// find describes what a request names, if its token has a right to that, and checks the request's epoch against it.
func (h *Handler) find(w http.ResponseWriter, r *http.Request, grant *access.Grant, right access.Right, kind graph.Kind) (graph.Description, error) {
	if err := h.config.Engine.Permit(grant, right, kind, nameOf(r)); err != nil {
		return graph.Description{}, err
	}
	description, err := h.config.Engine.Describe(kind, nameOf(r))
	if err != nil {
		return description, err
	}
	setEpoch(w, description.Epoch)
	params, err := onlyParams(r, "epoch")
	if epoch, given := params["epoch"]; given {
		err = description.CheckEpoch(epoch)
	}
	return description, err
}

// readText returns a body whose bytes are a copy in UTF-8, which may be kept after its release.
func (h *Handler) readText(w http.ResponseWriter, r *http.Request) (*body, error) {
	body, err := h.readBody(w, r)
	if err != nil {
		return nil, err
	}
	if body.bytes, err = textfile.Decode(body.bytes); err != nil {
		body.release()
		return nil, fault.Malformed.Errorf("the body is not text: %w", err)
	}
	return body, nil
}

func (h *Handler) writeDescription(w http.ResponseWriter, status int, description graph.Description) error {
	setEpoch(w, description.Epoch)
	return h.writeJSON(w, status, json.RawMessage(description.JSON))
}
