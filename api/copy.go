package api

import (
	"net/http"
	"strconv"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

// copyTable copies a table, or alters it in place. It takes as long as the rows do, and is given up if the client leaves.
func (h *Handler) copyTable(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	patch, err := h.readText(w, r)
	if err != nil {
		return err
	}
	defer patch.release()
	request, err := copyRequest(r)
	if err != nil {
		return err
	}
	request.Grant, request.Patch = grant, patch.bytes
	if err := h.config.Engine.Copy(r.Context(), request); err != nil {
		return err
	}
	status := http.StatusCreated
	if request.To == request.From {
		status = http.StatusOK
		h.config.Logger.Info("altered", "kind", graph.Table, "name", request.From)
	} else {
		h.config.Logger.Info("copied", "kind", graph.Table, "name", request.From, "to", request.To)
	}
	description, err := h.config.Engine.Describe(graph.Table, request.To)
	if err != nil {
		return err
	}
	return h.writeDescription(w, status, description)
}

func copyRequest(r *http.Request) (graph.CopyRequest, error) {
	params, err := onlyParams(r, "to", "epoch", "altered")
	request := graph.CopyRequest{From: nameOf(r), To: params["to"]}
	if err != nil {
		return request, err
	}
	if request.To == "" {
		return request, fault.Invalid.Errorf(`the parameter "to" is missing: give the copy's name, or the table's own to alter it`)
	}
	if epoch, given := params["epoch"]; given {
		request.Epoch = &epoch
	}
	if text, given := params["altered"]; given {
		count, err := strconv.ParseInt(text, 10, 64)
		if err != nil || count < 0 {
			return request, fault.Invalid.Errorf(`the parameter "altered" is %.40q, want a count`, text)
		}
		request.Altered = &count
	}
	return request, nil
}
