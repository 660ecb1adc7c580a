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

// These have all that version 2 added, each as a directory and as a checkpoint. history.txt has the requests that made
// them, and replies.txt what their writer then answered. Users have such files, so they are never written again.
const (
	version2 = "testdata/v2/"
	rollouts = "testdata/v2-rollouts/" // ragged fields, strings, late fields, consumers and groups
)

func TestADirectoryOfVersion2Opens(t *testing.T) {
	for _, fixture := range []string{version2, rollouts} {
		dir := t.TempDir()
		check(t, os.CopyFS(dir, os.DirFS(fixture+"data")))
		s := newRig(t).start(disk(dir))
		s.givesReplies(t, fixture+"replies.txt", func(string) bool { return true })
		s.mustStop(t)
	}
}

func TestACheckpointOfVersion2Opens(t *testing.T) {
	for fixture, replies := range map[string]string{version2: "replies.txt", rollouts: "restored.txt"} {
		s := newRig(t).start(newFakeDisk())
		check(t, restoreCheckpoint(s.Engine, bytes.NewReader(must(os.ReadFile(fixture+"checkpoint.rr")))))
		s.givesReplies(t, fixture+replies, func(request string) bool { // the first lacks one variable, and its streams have gaps
			return !strings.Contains(request, "graphs/total") && !strings.Contains(request, "gaps=true")
		})
		s.mustStop(t)
	}
}

// givesReplies sends the requests of a fixture's file of replies, and compares the replies.
func (s *server) givesReplies(t *testing.T, replies string, applies func(request string) bool) {
	handler := serve(s)
	defer handler.Close()
	for lines := fixtureLines(replies); len(lines) > 0; lines = lines[2:] {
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
		if _, body, _ := strings.Cut(reply, " "); json.Unmarshal([]byte(body), &got) != nil {
			t.Fatalf("%s gave %s", request, reply)
		}
		for name, value := range wanted {
			if !includes(got[name], value) {
				t.Errorf("%s: %s is %v, want %v, in %s", request, name, got[name], value, reply)
			}
		}
	}
}

// includes compares only the members that the wanted objects have, since later releases may add some.
func includes(got, want any) bool {
	gotMembers, _ := got.(map[string]any)
	members, isObject := want.(map[string]any)
	if !isObject || gotMembers == nil {
		return reflect.DeepEqual(got, want)
	}
	for name, value := range members {
		if !includes(gotMembers[name], value) {
			return false
		}
	}
	return true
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
