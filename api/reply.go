package api

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const (
	jsonType        = "application/json"
	safetensorsType = "application/x-safetensors"
)

func sendsSafetensors(r *http.Request) bool {
	media, _, _ := strings.Cut(r.Header.Get("Content-Type"), ";")
	return strings.EqualFold(strings.TrimSpace(media), safetensorsType)
}

// wantsSafetensors reports whether Accept names safetensors, and does not prefer JSON to it.
func wantsSafetensors(r *http.Request) bool {
	accept := strings.Join(r.Header.Values("Accept"), ",")
	if accept == safetensorsType {
		return true
	}
	quality := map[string]float64{}
	for item := range strings.SplitSeq(accept, ",") {
		media, params, _ := mime.ParseMediaType(item)
		quality[media] = 1
		if q, err := strconv.ParseFloat(params["q"], 64); err == nil {
			quality[media] = q
		}
	}
	return quality[safetensorsType] > 0 && quality[safetensorsType] >= quality[jsonType]
}

// replyWriters join a reply's small parts, each of which would cost a system call or two.
// Large parts pass through them uncopied.
var replyWriters = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 128<<10) }}

// writeTensors answers a run that has committed, so it has no error to report but a lost client.
func (h *Handler) writeTensors(w http.ResponseWriter, r *http.Request, result *graph.Result, asJSON bool) {
	h.beginReply(w)
	out := replyWriters.Get().(*bufio.Writer)
	out.Reset(w)
	write := writeSafetensors
	if asJSON {
		write = writeJSONTensors
	}
	if err := write(w.Header(), out, result); err != nil {
		h.config.Logger.Warn("reply not delivered", "path", r.URL.Path, "client", r.RemoteAddr, "error", err)
	}
	out.Reset(nil)
	replyWriters.Put(out)
}

func writeSafetensors(header http.Header, out *bufio.Writer, result *graph.Result) error {
	parts, size := tensor.EncodeSafetensors(result.Outputs), 0
	for _, part := range parts {
		size += len(part)
	}
	header.Set("Content-Type", safetensorsType)
	header.Set("Content-Length", strconv.Itoa(size))
	for _, part := range parts {
		if len(part) >= out.Size() { // or its start would be copied to fill the buffer
			_ = out.Flush() // Write repeats the error
		}
		if _, err := out.Write(part); err != nil {
			return err
		}
	}
	return out.Flush()
}

func writeJSONTensors(header http.Header, out *bufio.Writer, result *graph.Result) error {
	header.Set("Content-Type", jsonType)
	if err := result.WriteJSON(out); err != nil {
		return err
	}
	// A text that outgrew the buffer is already going out in chunks, and this has no effect.
	header.Set("Content-Length", strconv.Itoa(out.Buffered()))
	return out.Flush()
}

// growListing counts one more description of a listing against the limit on a reply, and as memory in flight.
func (h *Handler) growListing(listing *body, description graph.Description) error {
	const brackets = len(`{"variables":[]}`)
	size := len(description.JSON) + 1
	if total := brackets + listing.held() + size; total > h.config.MaxBody {
		return fault.TooLarge.Errorf("the listing would take %d bytes or more, and the limit is %d (--max-body); ask for each by its name", total, h.config.MaxBody)
	}
	return listing.reserve(size)
}

// writeJSON answers with a value. If that fails, it has written nothing.
func (h *Handler) writeJSON(w http.ResponseWriter, status int, value any) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return fmt.Errorf("encoding the reply: %w", err)
	}
	h.beginReply(w)
	w.Header().Set("Content-Type", cmp.Or(w.Header().Get("Content-Type"), jsonType))
	w.Header().Set("Content-Length", strconv.Itoa(text.Len()))
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(text.Bytes()) // a client that has gone needs no answer
	return nil
}
