package kafkatest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
)

// TokenServer serves OAuth's client credentials grant at the URL that it returns, which holds the secret.
// It accepts the client "reader" with the secret "hunter2" and the scope "a b".
func TokenServer(t *testing.T, issue http.HandlerFunc) string {
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if id, secret, _ := r.BasicAuth(); id != "reader" || secret != "hunter2" || r.FormValue("grant_type") != "client_credentials" || r.FormValue("scope") != "a b" {
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprintf(w, `{"error": "invalid_client", "error_description": %q}`, secret+r.Form.Encode())
			return
		}
		issue(w, r)
	}))
	t.Cleanup(web.Close)
	return web.URL + "/?key=hunter2"
}
