package api

import (
	_ "embed"
	"net/http"
	"sync"

	"go.yaml.in/yaml/v4"
)

//go:embed openapi.yaml
var openAPIText []byte

var openAPIDocument = sync.OnceValues(func() (document map[string]any, err error) {
	err = yaml.Unmarshal(openAPIText, &document)
	delete(document, "x-shared") // only a home for anchors
	return document, err
})

func (h *Handler) openAPI(w http.ResponseWriter, _ *http.Request) error {
	document, err := openAPIDocument()
	if err != nil {
		return err
	}
	return h.writeJSON(w, http.StatusOK, document)
}
