package api

import (
	"net/http"

	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

// invite gives a client that has passed access control the way to shared memory, where it has the same rights.
func (h *Handler) invite(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
	if h.config.NoSharedMemory {
		return fault.Conflict.Errorf("this server shares no memory (--no-shared-memory)")
	}
	invitation, err := h.local.Invite(&sessionService{Handler: h, grant: grant})
	if err != nil {
		return err
	}
	w.Header().Set("Cache-Control", "no-store")
	return h.writeJSON(w, http.StatusOK, invitation)
}

func (h *Handler) localUsage(w http.ResponseWriter, _ *http.Request, _ *access.Grant) error {
	return h.writeJSON(w, http.StatusOK, h.local.Usage())
}
