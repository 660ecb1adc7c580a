package store

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
)

// testdata/v1-served is the work of a released server, and is never written again. history.txt has the requests that
// it was sent, data/ is the directory that it left when it was killed, and replies.txt is what it answered on a restart.
// It has each sampler with each kind of table, and most rings have wrapped.
const served = "testdata/v1-served/"

func TestAReleasedServersDirectoryGivesTheSameReplies(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(served+"data")))
	s := newRig(t).start(disk(dir))
	defer s.mustStop(t)
	checkReplies(t, s, dir, func(reply string) string { return reply }, nil)
}

func TestTheSameHistoryGivesTheReleasedServersReplies(t *testing.T) {
	dir, rig := t.TempDir(), newRig(t)
	writer := rig.start(disk(dir))
	handler, first := serve(writer), map[string]string{}
	for _, request := range fixtureLines(served + "history.txt") {
		if first[request] = send(handler, request); !strings.HasPrefix(first[request], "2") {
			t.Errorf("%s\ngave %s", request, first[request])
		}
	}
	handler.Close()
	writer.mustStop(t)

	s := rig.start(disk(dir))
	defer s.mustStop(t)
	const retried = "POST tables/queue/sample?n=2&writer=trainer&seq=1" // whose rows the release lost in a restart
	checkReplies(t, s, dir, func(reply string) string { return withSortedMembers(withoutEpochs(reply)) }, map[string]string{retried: first[retried]})
}

// withSortedMembers takes "STATUS BODY". A reply that was stored comes back with its tensors in another order.
func withSortedMembers(reply string) string {
	status, body, _ := strings.Cut(reply, " ")
	var members map[string]json.RawMessage
	if json.Unmarshal([]byte(body), &members) != nil {
		return reply
	}
	return status + " " + string(must(json.Marshal(members)))
}

// placement matches the members of a description that depend on the device.
var placement = regexp.MustCompile(`"device":"[\w:]+"|"bytes":\d+`)

// added matches the members of a description or an error that the release did not have.
var added = regexp.MustCompile(`,"applied":\w+|,"evicted_early":\d+|,"free_frames":\[[^]]*\]|,"dropped":\{[^}]*\}|,"timeline":"[\w.]+"|,"epoch":"\w+"(,"(?:inputs|nodes)")|,"ids":\{"inputs":\{[^}]*\},"outputs":\{[^}]*\}\}`)

// checkReplies sends the requests of replies.txt in order, and compares the replies once both have been through mask.
func checkReplies(t *testing.T, s *server, dir string, mask func(string) string, corrected map[string]string) {
	handler := serve(s)
	defer handler.Close()
	for lines := fixtureLines(served + "replies.txt"); len(lines) > 0; lines = lines[2:] {
		request, want := lines[0], cmp.Or(corrected[lines[0]], lines[1])
		got := added.ReplaceAllString(send(handler, request), "$1")
		if strings.HasPrefix(request, "POST graphs/step/run") {
			got, want = drawnByGraph.ReplaceAllString(got, `"x":[]`), drawnByGraph.ReplaceAllString(want, `"x":[]`)
		}
		if seedParam.MatchString(request) && strings.HasPrefix(want, "200") && !strings.Contains(request, "tables/queue/") {
			checkDraws(t, dir, request, got, want)
		} else if mask(placement.ReplaceAllString(got, "")) != mask(placement.ReplaceAllString(want, "")) {
			t.Errorf("%s\n got %s\nwant %s", request, got, want)
		}
	}
	if strings.Contains(s.log.String(), "WARN") {
		t.Error(s.log)
	}
}

// fixtureLines returns a file's lines, without comments and blank ones.
func fixtureLines(name string) (lines []string) {
	for line := range strings.Lines(string(must(os.ReadFile(name)))) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			lines = append(lines, line)
		}
	}
	return lines
}

// Handler is that of package api, which imports this one. So an external test file sets NewHandler.
type Handler interface {
	http.Handler
	Close()
}

var NewHandler func(*graph.Engine, *Store) Handler

func serve(s *server) Handler { return NewHandler(s.Engine, s.store) }

// send takes a request as "METHOD PATH [BODY]", with the path under /v1/, and returns "STATUS BODY".
func send(handler http.Handler, request string) string {
	method, rest, _ := strings.Cut(request, " ")
	path, body, _ := strings.Cut(rest, " ")
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, httptest.NewRequest(method, "http://localhost/v1/"+path, strings.NewReader(body)))
	return strings.TrimSpace(fmt.Sprint(reply.Code, " ", reply.Body))
}
