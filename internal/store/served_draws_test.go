package store

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"strings"
	"testing"
)

// A seed's rows may change between releases. So a sample that the release answered is compared draw by draw.

var (
	seedParam = regexp.MustCompile(`seed=\d+`)
	// drawnByGraph matches the output of the fixture's graph that comes from a sample.
	drawnByGraph = regexp.MustCompile(`"x":\[[^]]*\]`)
)

// drawsIn returns each draw of a reply as text, with the table's totals. A weight that depends on the rest of its batch is left out.
func drawsIn(t *testing.T, request, reply string) (count int, draws map[string]bool) {
	var members map[string]any
	if err := json.Unmarshal([]byte(strings.TrimPrefix(reply, "200 ")), &members); err != nil {
		t.Fatalf("%s\ngave %s", request, reply)
	}
	if !strings.Contains(request, "normalize=") {
		delete(members, "_weight")
	}
	for _, member := range members {
		if list, is := member.([]any); is {
			count = len(list)
		}
	}
	draws = map[string]bool{}
	for i := range count {
		draw := maps.Clone(members)
		for name, member := range members {
			if list, is := member.([]any); is {
				draw[name] = list[i]
			}
		}
		draws[fmt.Sprint(draw)] = true
	}
	return count, draws
}

// checkDraws finds each of the release's draws with some seed. It samples from a copy of dir, since samples are counted.
func checkDraws(t *testing.T, dir, request, got, want string) {
	count, missing := drawsIn(t, request, want)
	if n, _ := drawsIn(t, request, got); n != count {
		t.Errorf("%s\n got %s\nwant %d draws", request, got, count)
	}
	scratch := t.TempDir()
	check(t, os.CopyFS(scratch, os.DirFS(dir)))
	s := newRig(t).start(disk(scratch))
	defer s.mustStop(t)
	handler := serve(s)
	defer handler.Close()
	table, _, _ := strings.Cut(strings.TrimPrefix(request, "POST "), "/sample")
	send(handler, "PATCH "+table+` {"rate_limit": null}`)
	for seed := 0; seed < 1000 && len(missing) > 0; seed++ {
		_, found := drawsIn(t, request, send(handler, seedParam.ReplaceAllString(request, fmt.Sprint("seed=", seed))))
		maps.DeleteFunc(missing, func(draw string, _ bool) bool { return found[draw] })
	}
	for draw := range missing {
		t.Errorf("%s\nnever gives the release's draw %s", request, draw)
	}
}
