package store

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

// finished returns a history that has run to its end: a snapshot taken under traffic, and two segments.
func finished(t *testing.T) *history {
	h := newHistory(newRig(t))
	h.play(func(string, string) error { return nil })
	check(t, errors.Join(h.refused...))
	return h
}

func (d *fakeDisk) segments() (names []string) {
	for _, name := range must(d.List()) {
		if _, isSegment := segmentNumber(name); isSegment {
			names = append(names, name)
		}
	}
	return names
}

var damageReport = regexp.MustCompile(`data/(\S+) is damaged at offset (\d+)`)

// refuses checks that start-up stops at the named file and changes nothing, and returns its offset and message.
func (h *history) refuses(files map[string][]byte, name string) (int, string) {
	h.t.Helper()
	d := diskWith(files).killed()
	s, err := h.tryStart(h.t.Context(), d)
	if err == nil {
		_ = s.stop()
		h.t.Fatalf("damage to %s went unnoticed", name)
	}
	report := damageReport.FindStringSubmatch(err.Error())
	if report == nil || report[1] != name {
		h.t.Fatalf("damage to %s was reported as: %v", name, err)
	}
	if !maps.EqualFunc(d.contents(), files, bytes.Equal) {
		h.t.Fatalf("a start-up that failed changed the files: %v", err)
	}
	return must(strconv.Atoi(report[2])), err.Error()
}

// followAdvice does what message says, and returns the commits that come back, or -1 if it offers none.
func (h *history) followAdvice(files map[string][]byte, message string) int {
	h.t.Helper()
	delete(files, markerName)
	d := diskWith(files)
	s, err := h.tryStart(h.t.Context(), d)
	if !strings.Contains(message, "delete data/synced.rr and start again") {
		if err == nil || !strings.Contains(message, "move the directory aside") {
			h.t.Fatalf("the advice is wrong: %s", message)
		}
		return -1
	}
	check(h.t, err)
	if !strings.Contains(s.log.String(), "the marker is missing") {
		h.t.Errorf("no warning in %q", s.log)
	}
	commits := h.prefix(message, s.state(), 0, len(workload))
	s.run(h.t, post("table/ranked/append", `{"x": 99}`))
	want := s.state()
	check(h.t, s.stop())
	sameState(h.t, h.restored(d), want)
	return commits
}

// recordStarts returns the offsets of a file's header and of each of its records.
func recordStarts(data []byte) []int {
	starts := []int{0}
	for at := headerSize; at < len(data); at += recordHeaderSize + int(binary.LittleEndian.Uint64(data[at+8:])) {
		starts = append(starts, at)
	}
	return starts
}

func TestAFlippedBitStopsStartUpWithAWayForward(t *testing.T) {
	h, random := finished(t), rand.New(rand.NewPCG(4, 4))
	outcomes := map[int]int{}
	for _, name := range append(h.disk.segments(), snapshotName) {
		sound := h.disk.contents()[name]
		starts, stride := recordStarts(sound), 5
		if name == snapshotName {
			stride = 41
		}
		for offset := len(sound) - 1; offset >= 0; offset -= stride * thinning {
			files := h.disk.contents()
			files[name][offset] ^= 1 << random.IntN(8)
			reported, message := h.refuses(files, name)
			if i, _ := slices.BinarySearch(starts, offset+1); reported != starts[i-1] {
				t.Fatalf("byte %d is in the record at %d, but: %s", offset, starts[i-1], message)
			}
			outcomes[h.followAdvice(files, message)]++
		}
	}
	// Each record costs just the commits from its own on, unless the snapshot needs it.
	if outcomes[-1] == 0 || outcomes[len(workload)-1] == 0 || outcomes[len(workload)-4] == 0 || outcomes[len(workload)] > 0 {
		t.Errorf("cases by the commits that came back: %v", outcomes)
	}
}

func TestAMissingOrShortenedFileStopsStartUp(t *testing.T) {
	h := finished(t)
	for _, name := range append(h.disk.segments(), snapshotName) {
		for _, size := range append(recordStarts(h.disk.contents()[name]), 10, headerSize+1) {
			files := h.disk.contents()
			files[name] = files[name][:size]
			_, message := h.refuses(files, name)
			h.followAdvice(files, message)
		}
		files := h.disk.contents()
		delete(files, name)
		if name == snapshotName {
			name = segmentName(1) // the log now lacks its start
		}
		_, message := h.refuses(files, name)
		if !strings.Contains(message, "missing") {
			t.Error(message)
		}
		h.followAdvice(files, message)
	}
}

func TestAFileFromElsewhereStopsStartUp(t *testing.T) {
	h, other := finished(t), finished(t)
	segments := h.disk.segments()
	for _, name := range append(segments, markerName) {
		files := h.disk.contents()
		files[name] = other.disk.contents()[name]
		_, message := h.refuses(files, name)
		if !strings.Contains(message, "another data directory") {
			t.Error(message)
		}
		h.followAdvice(files, message)
	}
	files := h.disk.contents()
	files[segments[1]] = files[segments[0]]
	h.refuses(files, segments[1])
}

func TestTheMarkerSurvivesDamageToOneCopy(t *testing.T) {
	h := finished(t)
	both := h.disk.contents()
	for _, offset := range []int{30, markerStride + 30} {
		files := h.disk.contents()
		files[markerName][offset]++
		both[markerName][offset]++
		sameState(t, withoutEpochs(h.restored(diskWith(files))), model()[len(workload)])
	}
	_, message := h.refuses(both, markerName)
	if commits := h.followAdvice(both, message); commits != len(workload) {
		t.Errorf("deleting the marker left %d of %d commits", commits, len(workload))
	}
}

func TestEitherCopyOfTheMarkerKnowsTheSyncBeforeLast(t *testing.T) {
	h := newHistory(newRig(t))
	s := h.start(h.disk)
	defer s.mustStop(t)
	for _, step := range workload[:2] {
		s.run(t, step)
		check(t, s.store.log.flush())
	}
	for _, offset := range []int{30, markerStride + 30} {
		files := h.disk.contents()
		files[markerName][offset]++
		files[segmentName(1)][headerSize+40]++
		h.refuses(files, segmentName(1))
	}
}

func TestAQuietSnapshotIsEnoughAlone(t *testing.T) {
	h := finished(t)
	s := h.start(h.disk)
	check(t, s.snapshot())
	check(t, s.stop())
	alone := diskWith(map[string][]byte{snapshotName: h.disk.contents()[snapshotName]})
	for range 2 {
		sameState(t, withoutEpochs(h.restored(alone)), model()[len(workload)])
	}
}

func TestAnUnknownVersionStopsStartUp(t *testing.T) {
	h := finished(t)
	for name := range h.disk.contents() {
		files := h.disk.contents()
		files[name][8] = 3
		binary.LittleEndian.PutUint32(files[name][60:], checksum(files[name][:60]))
		if name != markerName {
			delete(files, markerName) // even this must not make it a torn tail
		}
		d := diskWith(files).killed()
		_, err := h.tryStart(t.Context(), d)
		want := fmt.Sprintf("data/%s, offset 0: the format version is 3, and this release reads up to version 2; start", name)
		if err == nil || !strings.Contains(err.Error(), want) || !maps.EqualFunc(d.contents(), files, bytes.Equal) {
			t.Errorf("got %v, want %q and no change", err, want)
		}
	}
}

func TestAHoleInTheUnsyncedTailIsCutOffAcrossSegments(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	s := r.start(d)
	defer s.mustStop(t)
	s.run(t, workload[:2]...)
	check(t, s.Sync())
	want, synced := s.state(), len(d.contents()[segmentName(1)])
	s.run(t, workload[2:4]...)
	check(t, s.store.log.rotate())
	s.run(t, workload[4:6]...)

	for what, spoil := range map[string]func([]byte) []byte{
		"a hole before sound records": func(data []byte) []byte { clear(data[synced : synced+40]); return data },
		"an end between records":      func(data []byte) []byte { return data[:synced] },
		"an end inside a record":      func(data []byte) []byte { return data[:synced+30] },
	} {
		files := d.contents()
		files[segmentName(1)] = spoil(files[segmentName(1)])
		crashed := diskWith(files)
		next := r.start(crashed)
		sameState(t, next.state(), want)
		if !strings.Contains(next.log.String(), `msg="cutting off the log's torn tail" file=data/log-`) {
			t.Errorf("%s: the log says %q", what, next.log)
		}
		// Records of the same sizes fill the hole. What lay behind it must not come back.
		next.run(t, workload[2:4]...)
		refilled := next.state()
		check(t, next.stop())
		sameState(t, r.restored(crashed), refilled)
	}
}

func TestSyncedRecordsAreNotTakenForATornTailAfterAKill(t *testing.T) {
	h := newHistory(newRig(t))
	h.options.SyncAlways = true
	s := h.start(h.disk)
	defer s.mustStop(t)
	s.run(t, workload[:2]...)
	files := h.disk.contents()
	files[segmentName(1)][len(files[segmentName(1)])-1] ^= 1
	h.refuses(files, segmentName(1))
}

func TestAStartUpThatCannotFinishLeavesATornTailAlone(t *testing.T) {
	h := finished(t)
	files, last := h.disk.contents(), h.disk.segments()[1]
	files[last] = append(files[last], "torn"...)
	files[snapshotName+tempSuffix] = []byte("half")
	d := diskWith(files).killed()

	small := graph.New(graph.Config{Host: host.New(64)})
	defer small.Close()
	if _, err := open(t.Context(), small, d, Options{}, quiet); !errors.Is(err, fault.OutOfSpace) {
		t.Errorf("with too little memory: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	d.intercept(func(op, name string) error {
		if op == "read" && name == last {
			cancel()
		}
		return nil
	})
	if _, err := h.tryStart(ctx, d); !errors.Is(err, context.Canceled) {
		t.Errorf("when cancelled: %v", err)
	}
	if _, _, handles := d.usage(); handles != 0 || !maps.EqualFunc(d.contents(), files, bytes.Equal) {
		t.Errorf("%d files are open, or some have changed", handles)
	}
}
