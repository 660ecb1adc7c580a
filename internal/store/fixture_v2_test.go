package store

import (
	"bytes"
	"encoding/json"
	"os"
	"reflect"
	"strconv"
	"strings"
	"testing"
)

// testdata/v2 has all that version 2 added, as a directory and as a checkpoint. history.txt has the requests that made
// them, and replies.txt what their writer then answered. Users have such files, so they are never written again.
const version2 = "testdata/v2/"

func TestADirectoryOfVersion2Opens(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(version2+"data")))
	s := newRig(t).start(disk(dir))
	defer s.mustStop(t)
	s.givesVersion2Replies(t, func(string) bool { return true })
}

func TestACheckpointOfVersion2Opens(t *testing.T) {
	s := newRig(t).start(newFakeDisk())
	defer s.mustStop(t)
	check(t, restoreCheckpoint(s.Engine, bytes.NewReader(must(os.ReadFile(version2+"checkpoint.rr")))))
	s.givesVersion2Replies(t, func(request string) bool { // it lacks one variable, and its streams have gaps
		return !strings.Contains(request, "graphs/total") && !strings.Contains(request, "gaps=true")
	})
}

// givesVersion2Replies compares the members that the fixture's replies have, since later releases may add some.
func (s *server) givesVersion2Replies(t *testing.T, applies func(request string) bool) {
	handler := serve(s)
	defer handler.Close()
	for lines := fixtureLines(version2 + "replies.txt"); len(lines) > 0; lines = lines[2:] {
		request, want := lines[0], lines[1]
		if !applies(request) {
			continue
		}
		reply := send(handler, request)
		if ending, err := strconv.Unquote(want); err == nil { // of a safetensors file
			if !strings.HasSuffix(reply, ending) {
				t.Errorf("%s\n got %q\nwant it to end with %s", request, reply, want)
			}
			continue
		}
		var got, wanted map[string]any
		check(t, json.Unmarshal([]byte(want), &wanted))
		check(t, json.Unmarshal([]byte(reply[len("200 "):]), &got))
		for name, value := range wanted {
			if !reflect.DeepEqual(got[name], value) {
				t.Errorf("%s: %s is %v, want %v, in %s", request, name, got[name], value, reply)
			}
		}
	}
}

func TestAnEarlierReleaseRefusesADirectoryOnceItHasBeenOpened(t *testing.T) {
	files := map[string][]byte{}
	for _, entry := range must(os.ReadDir("testdata/v1")) {
		files[entry.Name()] = must(os.ReadFile("testdata/v1/" + entry.Name()))
	}
	d := diskWith(files)
	s := newRig(t).start(d)
	defer s.mustStop(t)
	// That release stops at either copy of the marker that has another version.
	if marker := d.names[markerName].saved; max(marker[8], marker[markerStride+8]) != formatVersion {
		t.Errorf("the marker on disk has the versions %d and %d", marker[8], marker[markerStride+8])
	}
}
