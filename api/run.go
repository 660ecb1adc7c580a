package api

import (
	"net/http"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/tensor"
)

// run is every data route: tensors in the body, parameters in the query, and tensors in the reply.
func (h *Handler) run(kind graph.Kind, verb string) grantedRoute {
	return func(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
		if err := h.serveRun(w, r, grant, kind, verb); err != nil {
			return h.withOutcome(err, grant, r.URL.RawQuery)
		}
		return nil
	}
}

func (h *Handler) serveRun(w http.ResponseWriter, r *http.Request, grant *access.Grant, kind graph.Kind, verb string) error {
	body, err := h.readBody(w, r)
	if err != nil {
		return err
	}
	defer body.release()
	program, err := h.program(grant, kind, nameOf(r), verb)
	if err != nil {
		return err
	}
	header := setEpochs(w, program)
	request, err := parseRequest(r.URL.RawQuery)
	if err != nil {
		return err
	}
	request.Grant, request.Seat, request.AsJSON = grant, body, !wantsSafetensors(r)
	if request.Inputs, err = h.decode(r, body, program); err != nil {
		return err
	}
	ctx := r.Context()
	if err := ctx.Err(); err != nil {
		return err
	}
	if request.Timeout > 0 {
		ctx = inspect.WithClient(ctx, r.RemoteAddr)
	}
	result, err := program.Run(ctx, request)
	if err != nil {
		header.update(program.Latest())
		return err
	}
	defer result.Release()
	header.update(result.Program())
	h.writeTensors(w, r, result, request.AsJSON)
	return nil
}

func (h *Handler) decode(r *http.Request, body *body, program *graph.Program) ([]tensor.Tensor, error) {
	if len(body.bytes) == 0 {
		return nil, nil
	}
	if sendsSafetensors(r) {
		return h.decoder(program).Safetensors(body.bytes)
	}
	// Two bytes of text, such as "0,", can come to eight.
	decoder := h.decoder(program)
	decoder.Reserve = func(size int) error { return body.reserve(min(size, h.config.MaxBody-body.reserved)) }
	if err := decoder.Reserve(4 * len(body.bytes)); err != nil {
		return nil, err
	}
	return decoder.JSON(body.bytes)
}

func (h *Handler) decoder(program *graph.Program) tensor.Decoder {
	decoder := program.Decoder()
	decoder.Limits, decoder.MaxBytes = h.config.Limits, h.config.MaxBody
	return decoder
}

// epochHeaders holds the values of Replayring-Epoch and Replayring-Timeline, which share one allocation.
type epochHeaders [2]string

func setEpochs(w http.ResponseWriter, program *graph.Program) *epochHeaders {
	values := &epochHeaders{program.Epoch(), program.Timeline()}
	for i, name := range [...]string{"Replayring-Epoch", "Replayring-Timeline"} {
		if values[i] != "" {
			w.Header()[name] = values[i : i+1 : i+1]
		}
	}
	return values
}

// update follows a run, which may have begun a timeline or moved on to a restored table.
func (h *epochHeaders) update(program *graph.Program) {
	*h = epochHeaders{program.Epoch(), program.Timeline()}
}

func setEpoch(w http.ResponseWriter, epoch string) {
	if epoch != "" {
		w.Header().Set("Replayring-Epoch", epoch)
	}
}
