package api

import (
	"net/http"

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
