package buffer_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// Each camera has two frames of two planes, which have two pixels.
const (
	cameraFields = `"front": {"dtype": "int32", "shape": [4, 2]}, "wrist": {"dtype": "int32", "shape": [2, 4]}`
	cameraFrames = `"frames": [{"fields": ["front"], "stack": 2}, {"fields": ["wrist"], "stack": 2, "axis": -1}]`
)

func cameraRow(step int) string {
	a, b := step, step+1
	return fmt.Sprintf(`"front": [[%d, 1], [2, %[1]d], [%d, 1], [2, %[2]d]], "wrist": [[%[1]d, 3, %[2]d, 3], [4, -%[1]d, 4, -%[2]d]]`, a, b)
}

func TestColourCamerasOnEitherAxisShareFramesAndFillTheTable(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(200, cameraFields, cameraFrames))
	var rows string
	for step := 1; step <= 500; step++ {
		rows += "{" + cameraRow(step) + "}\n"
	}
	r.Do("table/t/append", rows)
	r.Match(r.Info("table/t"), `{"size": 200, "evicted_early": 0}`)
	r.Expect("table/t/get", `{"_id": [300, 0]}`, `{"front": [[[301, 1], [2, 301], [302, 1], [2, 302]], [[0, 0], [0, 0], [0, 0], [0, 0]]],
		"wrist": [[[301, 3, 302, 3], [4, -301, 4, -302]], [[0, 0, 0, 0], [0, 0, 0, 0]]]}`)
	r.Expect("table/t/get", `{"_id": []}`, `{"wrist": []}`)
}

func TestEachGroupMayBeSentWholeOrByItsIndex(t *testing.T) {
	const (
		front, frontFrames = `"front": [[1, 1], [2, 1], [2, 1], [2, 2]]`, `"_frames": [[[2, 1], [2, 2]], [[1, 1], [2, 1]]], "_frame_index": [1, 0]`
		wrist, wristFrames = `"wrist": [[1, 3, 2, 3], [4, -1, 4, -2]]`, `"_frames.wrist": [[[1, 3], [4, -1]], [[2, 3], [4, -2]]]`
		wristIndex         = `"_frame_index.wrist": [0, 1]`
	)
	r := graphtest.New(t)
	r.Make("table/t", definition(8, cameraFields, cameraFrames))
	for _, parts := range [][]string{{front, wrist}, {frontFrames, wrist}, {front, wristFrames, wristIndex}, {frontFrames, wristFrames, wristIndex}} {
		r.Do("table/t/append", `{"_stream": 5, `+strings.Join(parts, ", ")+"}")
		r.Expect("table/t/scan?newest=1", "", `{"_stream": [5], "front": [[[1, 1], [2, 1], [2, 1], [2, 2]]], "wrist": [[[1, 3, 2, 3], [4, -1, 4, -2]]]}`)
	}
	for words, parts := range map[string][]string{
		`"_frames.wrist" and "_frame_index.wrist" go together`:       {front, wrist, wristIndex},
		`"wrist" is given twice: whole, and by "_frame_index.wrist"`: {front, wrist, wristFrames, wristIndex},
		`"wrist" is missing`:                 {frontFrames},
		`"_frame_index.wrist"[0][1] is 2`:    {front, wristFrames, `"_frame_index.wrist": [0, 2]`},
		`"_frames.wrist" has shape [2]`:      {front, wristIndex, `"_frames.wrist": [0, 2]`},
		`"_frame_index.wrist" holds boolean`: {front, wristFrames, `"_frame_index.wrist": [false, true]`},
	} {
		r.Refuse("table/t/append", "{"+strings.Join(parts, ", ")+"}", fault.Invalid, words)
	}
	r.Match(r.Info("table/t"), `{"appended": 4}`)
}

func TestADefinitionWithNoCapacityMatchesTheStoredRing(t *testing.T) {
	const fields = `"a": {"dtype": "int32", "shape": [2]}, "b": {"dtype": "int32", "shape": [2]}`
	const frames = `"frames": {"fields": ["a", "b"], "stack": 2%s}`
	old := graphtest.New(t)
	journal := old.Restore()
	old.Make("table/t", definition(100, fields, fmt.Sprintf(frames, `, "capacity": 110`)))

	r := graphtest.New(t)
	r.Restore(journal.Sets...)
	r.Make("table/t", definition(100, fields, fmt.Sprintf(frames, "")))
	r.Refused(r.TryMake("table/t", definition(100, fields, fmt.Sprintf(frames, `, "capacity": 220`))), fault.Conflict, "frames.capacity is 110, not 220")
	r.Refused(r.TryMake("table/t", definition(100, fields, fmt.Sprintf(frames, `, "axis": -1`))), fault.Conflict, "frames.axis")
	r.Refused(r.TryMake("table/t", definition(100, fields)), fault.Conflict, "frames")
}

// Only "noise" has stacks that share nothing, so only its ring is too small.
func noisyTable(capacity string) string {
	return definition(100, `"still": {"dtype": "int32", "shape": [4]}, "noise": {"dtype": "int32", "shape": [4]}`, `"min_size": 80`,
		`"frames": [{"fields": ["still"], "stack": 4}, {"fields": ["noise"], "stack": 4`+capacity+`}]`)
}

func noisyRows(n int) string {
	var still, noise [][]int
	for i := range n {
		still, noise = append(still, []int{1, 1, 1, 1}), append(noise, []int{4 * i, 4*i + 1, 4*i + 2, 4*i + 3})
	}
	return fmt.Sprintf(`{"still": %s, "noise": %s}`, list(still), list(noise))
}

func TestARingThatIsTooSmallWarnsOnceWithACapacityThatDoes(t *testing.T) {
	var log bytes.Buffer
	r := graphtest.Logging(t, devicetest.Device(t), graph.Limits{}, slog.NewTextHandler(&log, nil))
	r.Make("table/t", noisyTable(""))
	r.Make("graph/g", `{"nodes": [{"id": "put", "op": "append", "table": "t", "in": `+noisyRows(40)+`},
		{"id": "fail", "op": "check", "in": [false]}], "outputs": {}}`)
	r.Refuse("graph/g/run", "", fault.Aborted)
	if r.Match(r.Info("table/t"), `{"evicted_early": 0}`); log.Len() > 0 {
		t.Fatalf("evictions that were undone logged %s", &log)
	}

	r.Do("table/t/append", noisyRows(40))
	r.Do("table/t/append", noisyRows(260))
	r.Match(r.Info("table/t"), `{"size": 27, "evicted_early": 273}`)
	warning := regexp.MustCompile(`^.*level=WARN .* table=t ring="frames \(noise\)" capacity=110 capacity_needed=(\d+).*\n$`).FindStringSubmatch(log.String())
	if warning == nil {
		t.Fatalf("the log is %q, want one warning", &log)
	}
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "27 of 80 rows", "frames (noise) is full", "273 rows early", "from 110 to "+warning[1])

	r.Make("table/enough", noisyTable(`, "capacity": `+warning[1]))
	r.Do("table/enough/append", noisyRows(300))
	r.Match(r.Info("table/enough"), `{"size": 100, "evicted_early": 0}`)
}

func TestEarlyEvictionsOutlastARestartAndAreNotBlamedAfterAClear(t *testing.T) {
	first := graphtest.New(t)
	journal := first.Restore()
	first.Make("table/t", noisyTable(""))
	first.Do("table/t/append", noisyRows(20))
	first.Do("table/t/remove", `{"_id": [3, 4]}`)
	first.Do("table/t/append", noisyRows(20))
	var dump graphtest.Journal
	first.Check(first.Dump(context.Background(), func() error { return nil }, dump.Keep))

	for _, stored := range []*graphtest.Journal{journal, &dump} {
		r := graphtest.New(t)
		r.Restore(stored.Sets...)
		r.Match(r.Info("table/t"), `{"size": 27, "evicted_early": 11}`)
		r.Refuse("table/t/sample?n=1", "", fault.NotReady, "frames (noise) is full")

		r.Do("table/t/clear", "")
		r.Match(r.Info("table/t"), `{"evicted_early": 11}`)
		if _, err := r.Try(context.Background(), "table/t/sample?n=1", ""); err == nil || strings.Contains(err.Error(), "frames") {
			t.Errorf("after a clear: got %v, want a refusal that blames no ring", err)
		}
	}
}
