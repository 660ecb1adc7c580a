package api

import (
	"cmp"
	"net/http"

	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/schema"
)

// withdraw settles for good whether one of a writer's requests has been applied. Each token has writers of its own.
func (h *Handler) withdraw(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	params, err := onlyParams(r, "seq")
	if err := cmp.Or(err, schema.CheckName("writer", nameOf(r))); err != nil {
		return err
	}
	seq, err := parseSeq(params["seq"])
	if err != nil {
		return err
	}
	mayWrite := grant.Has(access.Append) || grant.Has(access.Change) // other tokens have nothing to withdraw, and get no memory
	return h.writeJSON(w, http.StatusOK, map[string]bool{"applied": mayWrite && h.config.Engine.Withdraw(grant, nameOf(r), seq)})
}
