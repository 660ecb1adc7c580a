package main

import (
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/replayring/replayring/internal/config"
	"github.com/replayring/replayring/internal/testing/texttest"
)

// withHeader sets a header of each request.
type withHeader struct{ name, value string }

func (h withHeader) RoundTrip(r *http.Request) (*http.Response, error) {
	r.Header.Set(h.name, h.value)
	r.Host, r.Close = r.Header.Get("Host"), true
	return new(http.Transport).RoundTrip(r)
}

func (c client) with(name, value string) client {
	c.http = &http.Client{Transport: withHeader{name, value}}
	return c
}

func (c client) as(secret string) client { return c.with("Authorization", "Bearer "+secret) }

const threeTokens = `
tables:
  t: {capacity: 64, fields: {x: {dtype: int64}}}
  u: {capacity: 64, fields: {x: {dtype: int64}}}
tokens:
  actors: {secret: !env ACTORS, role: append, tables: [t]}
  trainer: {secret: !file %s, role: train}
  nobody: {secret: hush-nobody, role: admin, tables: []}
`

func tokenFlags(t *testing.T) []string {
	t.Setenv("ACTORS", "hush-actors")
	saved, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("hush-trainer\r\n")
	return []string{"--token=hush-root", "--config", texttest.WriteFile(t, "c.yaml", fmt.Sprintf(threeTokens, texttest.WriteFile(t, "secret", saved)))}
}

func TestConfiguredTokensWorkAndAreNeverShown(t *testing.T) {
	var log output
	dir := t.TempDir()
	logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	r := runInProcess(t, newTestServer(t, logger, append(tokenFlags(t), "--data-dir", dir)...))
	r.waitUntilReady()
	shown := r.as("hush-actors").want(200, "POST /v1/tables/t/append?writer=w&seq=0", `{"x": 7}`) +
		r.as("hush-actors").want(403, "POST /v1/tables/u/append", `{"x": 7}`, "actors") +
		r.as("hush-trainer").want(200, "POST /v1/tables/t/scan", "", "[7]") +
		r.as("hush-trainer").want(403, "DELETE /v1/tables/u", "", "admin") +
		r.as("hush-nobody").want(403, "DELETE /v1/tables/u", "") +
		r.as("hush-root").want(204, "DELETE /v1/tables/u", "") +
		r.as("hush-root").want(200, "GET /metrics", "") +
		r.as("hush-wrong").want(401, "GET /v1/tables", "") +
		r.want(401, "GET /v1/tables?token=hush-root", "")
	if err := r.stop(); err != nil {
		t.Fatal(err)
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*"))
	for _, file := range files {
		stored, _ := os.ReadFile(file)
		shown += string(stored)
	}
	texttest.WantWords(t, log.String(), "forbidden", "unauthorized")
	if strings.Contains(shown+log.String(), "hush") {
		t.Errorf("a secret was shown or stored:\n%s", &log)
	}
}

func TestATokensWritersOutliveARestartAndAnothersFlood(t *testing.T) {
	flags := append(tokenFlags(t), "--data-dir", t.TempDir(), "--max-writers=4")
	for life := range 3 { // the second replays the log, and the third reads a snapshot
		r := serveWith(t, flags...)
		r.waitUntilReady()
		r.as("hush-actors").want(200, "POST /v1/tables/t/append?writer=w&seq=5", `{"x": 1}`, "[0]")
		for i := range 8 {
			r.as("hush-trainer").want(200, fmt.Sprintf("POST /v1/tables/t/append?writer=w%d&seq=0", i), `{"x": 1}`, fmt.Sprintf("[%d]", 1+8*life+i))
		}
		if life == 1 {
			r.as("hush-root").want(200, "POST /v1/snapshot", "")
		}
		if err := r.stop(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestMistakesInATokenAreRefusedWithoutItsSecret(t *testing.T) {
	for text, says := range map[string]string{
		"a: hush":                                                            "needs a definition",
		"hush: {role: read}":                                                 "secret is missing",
		"hush+hush: {secret: a, role: read}":                                 "its name",
		"a: {secret:hush, role: read}":                                       "unknown key",
		"a: {secret: hush,hush, role: read}":                                 "unknown key",
		"a: {secret: read, role: hush}":                                      "append, read, train or admin",
		"a: {secret: hush}":                                                  `"role"`,
		"a: {secret: *hush, role: read}":                                     "anchor",
		"a: {secret: &hush , role: read}":                                    "quotes",
		"a: {secret: !hush x, role: read}":                                   "quotes",
		"a: {secret: !!int hush, role: read}":                                "!!int",
		"a: {secret: {hush: }, role: read}":                                  "quotes",
		"a: {secret: 1234, role: read}":                                      "quotes",
		"a: {secret: @hush, role: read}":                                     "cannot start",
		"a: {secret: !env hush, role: read}":                                 "environment variable",
		"a: {secret: !file hush, role: read}":                                "file cannot be read",
		"a: {secret: 'hush\u00e9', role: read}":                              "ASCII",
		"a: {secret: hush, role: read, table: [t]}":                          "unknown key",
		"a: {secret: hush, role: read, tables: t}":                           "a list",
		"a: {secret: hush, role: read, tables: ~}":                           "a list",
		"a: {secret: hush, role: read, tables: }":                            "a list",
		"a: {secret: hush, role: read, tables: [t*]}":                        "no patterns",
		"a: {secret: hush, role: read}\n  b: {secret: ' hush', role: admin}": "same secret",
	} {
		_, err := config.Load(texttest.WriteFile(t, "c.yaml", "tokens:\n  "+text+"\n"))
		texttest.WantWords(t, err, says)
		if says != "!!int" { // for which the library gives no line
			texttest.WantWords(t, err, fmt.Sprintf("line %d", 2+strings.Count(text, "\n")))
		}
		if err != nil && strings.Contains(err.Error(), "hush") {
			t.Errorf("%s: the error shows the secret: %v", text, err)
		}
	}
	c, err := parse(append(tokenFlags(t), "--token=hush-actors")...)
	if err == nil {
		_, err = newServer(c, slog.New(slog.DiscardHandler))
	}
	texttest.WantWords(t, err, "--token", "same secret")
}

func TestAllowHostAddsNames(t *testing.T) {
	r := serveWith(t, "--allow-host", "replay.example, other.example.")
	own, _ := os.Hostname()
	for host, status := range map[string]int{"replay.example:7420": 200, "other.example": 200, own: 200, "elsewhere.example": 403} {
		r.with("Host", host).want(status, "GET /v1/tables", "")
	}
}

func TestNoNameReachesTheFileSystem(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	r := serveWith(t, "--data-dir", filepath.Join("a", "b", "data"))
	r.waitUntilReady()
	const table = `{"capacity": 1, "fields": {"x/../../../out": {"dtype": "bool"}}}`
	for _, name := range []string{"..", "../out", "../../out", `..\out`, filepath.Join(root, "out"), "out\x00", "C:out", "."} {
		escaped := strings.ReplaceAll(url.PathEscape(name), ".", "%2E")
		r.want(422, "PUT /v1/tables/"+escaped, table, "name")
		r.want(422, "PUT /v1/variables/"+escaped, `{"dtype": "bool"}`, "name")
		r.want(422, "PUT /v1/graphs/"+escaped, `{"nodes": [], "outputs": {}}`, "name")
		r.want(404, "GET /static/"+escaped, "")
	}
	r.want(201, "PUT /v1/tables/out", table)
	r.want(422, "POST /v1/tables/out/append?writer=..%2Fout&seq=0", `{"x/../../../out": true}`, "name")
	r.want(200, "POST /v1/tables/out/append?writer=out&seq=0", `{"x/../../../out": true}`)
	r.want(200, "POST /v1/snapshot", "")
	ours := regexp.MustCompile(`^a/b/data/(log-\d+\.rr|snapshot\.rr|synced\.rr|(?i:lock)\S*)$`)
	files := 0
	err := fs.WalkDir(os.DirFS(root), ".", func(path string, _ fs.DirEntry, err error) error {
		if err == nil && !slices.Contains([]string{".", "a", "a/b", "a/b/data"}, path) {
			if files++; !ours.MatchString(path) {
				t.Errorf("the server made %s", path)
			}
		}
		return err
	})
	if err != nil || files == 0 {
		t.Errorf("found %d files: %v", files, err)
	}
}
