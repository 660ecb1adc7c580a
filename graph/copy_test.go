package graph_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const (
	oneNumber = `"x": {"dtype": "int32"}`
	stepsOfX  = oneNumber + `, "reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`
	// largeRow makes a table of a few hundred rows large enough to be copied in several parts.
	largeRow = oneNumber + `, "pixels": {"dtype": "uint8", "shape": [16384], "default": 1}`
)

func tableOf(capacity int, fields string, keys ...string) string {
	return fmt.Sprintf(`{"capacity": %d, "fields": {%s}%s}`, capacity, fields, strings.Join(append([]string{""}, keys...), ", "))
}

// upTo returns the JSON list of the numbers below n.
func upTo(n int) string {
	numbers := make([]string, n)
	for i := range numbers {
		numbers[i] = fmt.Sprint(i)
	}
	return "[" + strings.Join(numbers, ",") + "]"
}

func copyT(r *graphtest.Rig, to, patch string) error {
	return r.Copy(context.Background(), graph.CopyRequest{From: "t", To: to, Patch: []byte(patch)})
}

// meanwhile returns a context that does something once, when a copy has got the first part of a table of large rows.
func meanwhile(do func() error) context.Context { return &interruption{context.Background(), 5, do} }

type interruption struct {
	context.Context
	after int
	do    func() error
}

func (c *interruption) Err() error {
	if c.after--; c.after == 0 {
		return c.do()
	}
	return nil
}

func TestACopyThatCannotWorkIsRefusedAndChangesNothing(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", tableOf(8, stepsOfX, `"episodes": {}`, `"min_size": 4`))
	r.Make("table/taken", tableOf(1, oneNumber))
	r.Make("graph/g", `{"nodes": [{"id": "r", "op": "scan", "table": "t"}], "outputs": {"x": "r.x"}}`)
	r.Do("table/t/append", `{"x": 7, "reward": 0, "terminated": false, "truncated": false, "_stream": 0}`)
	before, bytes := r.Info("table/t"), r.Bytes()
	for _, c := range []struct {
		to, patch string
		code      fault.Code
		words     string
	}{
		{"taken", ``, fault.Conflict, `"taken" exists`},
		{"a/b", ``, fault.Invalid, "name"},
		{"c", `{"capacity": 9`, fault.Malformed, "not valid JSON"},
		{"c", `[]`, fault.Invalid, "want an object"},
		{"c", `{"capacty": 9}`, fault.Invalid, `unknown key "capacty"`},
		{"c", `{"capacty": null}`, fault.Invalid, `unknown key "capacty"`},
		{"c", `{"capacity": null}`, fault.Invalid, `"capacity" is missing`},
		{"c", `{"capacity": -1}`, fault.Invalid, "capacity is -1"},
		{"c", `{"fields": null}`, fault.Invalid, `"fields" is missing`},
		{"t", `{"capacity": 3}`, fault.Invalid, "min_size is 4"},
		{"t", `{"evict": "random"}`, fault.Invalid, "episodes"},
		{"t", `{"fields": {` + stepsOfX + `, "bonus": {"dtype": "int8"}}}`, fault.Invalid, `"bonus" is new, so it needs a "default"`},
		{"t", `{"fields": {` + strings.Replace(stepsOfX, "int32", "int64", 1) + `}}`, fault.Invalid, `"x" is int32 [] and cannot become int64`},
		{"t", `{"fields": {` + strings.Replace(stepsOfX, `"int32"`, `"int32", "shape": [1]`, 1) + `}}`, fault.Invalid, "cannot become int32 [1]"},
		{"t", `{"fields": {` + oneNumber + `}}`, fault.Invalid, "episodes.terminated"},
		{"t", `{"fields": {` + strings.TrimPrefix(stepsOfX, oneNumber+",") + `}}`, fault.Conflict, `graph "g" could no longer run`},
	} {
		r.Refused(copyT(r, c.to, c.patch), c.code, c.words)
	}
	r.Refused(r.Copy(t.Context(), graph.CopyRequest{From: "none", To: "c"}), fault.NotFound)
	r.Refused(r.Copy(t.Context(), graph.CopyRequest{From: "t", To: "c", Epoch: new("0")}), fault.Conflict, "epoch")
	r.Refused(r.Copy(t.Context(), graph.CopyRequest{From: "t", To: "t", Altered: new(int64(1))}), fault.Conflict, "altered 0 times, not 1")
	if after := r.Info("table/t"); fmt.Sprint(after) != fmt.Sprint(before) || r.Bytes() != bytes {
		t.Errorf("the table was %s, and is %s", before, after)
	}
	r.Expect("graph/g/run", "", `{"x": [7]}`)
}

func TestAnAlterNeedsRoomForBothTablesAndGivesTheOldRoomBack(t *testing.T) {
	r := graphtest.On(t, host.New(1<<20), graph.Limits{Tables: 1})
	r.Make("table/t", tableOf(100_000, oneNumber))
	r.Refused(copyT(r, "t", `{"capacity": 200000}`), fault.OutOfSpace, "the old table and the new one")
	r.Refused(copyT(r, "c", `{"capacity": 1}`), fault.OutOfSpace, "limit of 1 tables")
	for i := range 5 {
		r.Check(copyT(r, "t", fmt.Sprintf(`{"capacity": %d}`, 120_000+i)))
	}
	r.Match(r.Info("table/t"), `{"capacity": 120004, "altered": 5}`)
}

func TestADeclaredTableCanBeCopiedButNotAltered(t *testing.T) {
	e := graph.New(graph.Config{Host: host.New(0), Logger: slog.New(slog.DiscardHandler), Placement: func(_ graph.Kind, name string) (string, bool) { return "", name == "t" }})
	defer graphtest.Close(t, e)
	if _, err := e.Define(graph.Table, "t", []byte(tableOf(4, oneNumber))); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ from, to, refusal string }{{"t", "t", "--config"}, {"t", "c", ""}, {"c", "c", ""}} {
		err := e.Copy(t.Context(), graph.CopyRequest{From: c.from, To: c.to, Patch: []byte(`{"capacity": 9}`)})
		if (err != nil) != (c.refusal != "") || err != nil && (fault.CodeOf(err) != fault.Conflict || !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("from %s to %s: got %v, want %q", c.from, c.to, err, c.refusal)
		}
	}
}

func TestAnAlteredTableSaysSoAndKeepsItsRetriesAndItsLimiterThroughARestart(t *testing.T) {
	r := graphtest.New(t)
	journal, limit := r.Restore(), `"rate_limit": {"samples_per_insert": 2, "tolerance": 100}`
	r.Make("table/t", tableOf(4, oneNumber, limit))
	r.Do("table/t/append?writer=w&seq=0", `{"x": [0, 1, 2]}`)
	r.Check(copyT(r, "t", `{"min_size": 2}`))
	r.Check(copyT(r, "t", ""))
	if altered := r.Info("table/t")["altered"]; altered != nil {
		t.Errorf("a table that was only tuned has been altered %s times", altered)
	}
	r.Check(copyT(r, "t", `{"capacity": 8}`))
	r.Check(copyT(r, "defaults", `{"min_size": null, "sampler": null, "rate_limit": null, "evict": null, "device": null, "frames": null}`))
	r.Match(r.Info("table/defaults"), `{"size": 3, "min_size": 1}`)
	r.Check(copyT(r, "same", ""))
	r.Check(copyT(r, "other", `{"rate_limit": {"samples_per_insert": 3, "tolerance": 100}}`))
	restarted := graphtest.New(t)
	restarted.Restore(journal.Sets...)
	for _, r := range []*graphtest.Rig{r, restarted} {
		r.Expect("table/t/append?writer=w&seq=0", `{"x": [0, 1, 2]}`, `{"_id": [0, 1, 2]}`)
		r.Match(r.Info("table/t"), `{"size": 3, "altered": 1, "balance": 4, "min_size": 2}`)
		r.Match(r.Info("table/same"), `{"size": 3, "balance": 4}`)
		r.Match(r.Info("table/other"), `{"size": 3, "balance": 0}`)
		r.Make("table/t", tableOf(8, oneNumber))
		r.Refused(r.TryMake("table/t", tableOf(4, oneNumber, limit)), fault.Conflict, "was altered", "capacity is 8, not 4")
		if err := r.TryMake("table/same", tableOf(4, oneNumber)); err == nil || strings.Contains(err.Error(), "altered") {
			t.Errorf("got %v for a table that was never altered", err)
		}
	}
	timeline := r.Timeline("table/same")
	r.Do("table/same/append", `{"x": 3}`)
	r.Expect("table/same/get?epoch="+timeline, `{"_id": [0]}`, `{"_found": [true]}`)
}

func TestEpisodesAndFramesFollowTheFieldsAndTheCapacity(t *testing.T) {
	r := graphtest.New(t)
	stack := `{"dtype": "int8", "shape": [2]}`
	r.Make("table/t", tableOf(100, stepsOfX+`, "obs": `+stack+`, "next_obs": `+stack, `"episodes": {}`, `"frames": {"fields": ["obs", "next_obs"], "stack": 2}`))
	r.Do("table/t/append", `{"x": [0, 1], "reward": [0, 0], "terminated": [0, 0], "truncated": [0, 0], "obs": [[1, 2], [2, 3]], "next_obs": [[2, 3], [3, 4]], "_stream": [0, 0]}`)
	fields := strings.Replace(stepsOfX, `"reward"`, `"next_x": {"dtype": "int32", "default": 5}, "gain"`, 1)
	fields = strings.Replace(fields, `"float32"`, `"float32", "default": 0`, 1) + `, "obs": ` + stack
	r.Check(copyT(r, "t", `{"capacity": 200, "fields": {`+fields+`}}`))
	info := r.Info("table/t")
	for key, want := range map[string]string{
		"episodes": `{"reward":"","terminated":"terminated","truncated":"truncated","next":["next_x"]}`, "frames": `{"fields":["obs"],"stack":2,"capacity":220}`,
	} {
		if string(info[key]) != want {
			t.Errorf("%s is %s, want %s", key, info[key], want)
		}
	}
	r.Make("table/t", tableOf(200, fields, `"episodes": {}`, `"frames": {"fields": ["obs"], "stack": 2}`))
	r.Expect("table/t/scan", "", `{"obs": [[1, 2], [2, 3]], "next_x": [5, 5]}`)
	r.Check(copyT(r, "t", `{"fields": {"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`))
	if info := r.Info("table/t"); info["frames"] != nil {
		t.Errorf("frames is %s after all its fields were dropped", info["frames"])
	}
}

func TestOtherEndFlagsPartAndJoinTheStoredEpisodes(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", tableOf(8, stepsOfX+`, "life": {"dtype": "bool"}`, `"episodes": {}`))
	r.Do("table/t/append", `{"x": [0, 1, 2, 3, 4], "reward": [1, 2, 4, 8, 16], "terminated": [0, 0, 1, 0, 0], "truncated": [0, 0, 0, 0, 0],
		"life": [1, 0, 0, 1, 0], "_stream": [0, 0, 0, 0, 0]}`)
	r.Check(copyT(r, "t", `{"episodes": {"terminated": "life"}}`))
	r.Expect("table/t/scan?gaps=true", "", `{"_position": [0, 0, 1, 2, 0]}`)
	r.Expect("table/t/get?steps=reward:0:4", `{"_id": [0, 1, 4]}`, `{"reward": [[1, 0, 0, 0], [2, 4, 8, 0], [16, 0, 0, 0]]}`)
}

func TestAnEpisodeThatSpansAnAlterCountsAsWhole(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", tableOf(2, stepsOfX, `"episodes": {}`))
	r.Do("table/t/append", `{"x": [0, 0, 0, 0], "reward": [1, 2, 4, 8], "terminated": [1, 0, 0, 0], "truncated": [0, 0, 0, 0], "_stream": [0, 0, 0, 0]}`)
	r.Check(copyT(r, "t", `{"capacity": 9}`))
	r.Do("table/t/append", `{"x": 0, "reward": 16, "terminated": true, "truncated": false, "_stream": 0}`)
	r.Check(r.Inspect("t", func(table inspect.Table) error {
		if e := table.Episodes(); e.Whole != 2 || e.Missed != 0 || *e.Latest[0].Return != 1 || *e.Latest[1].Return != 30 {
			t.Errorf("the episodes are %+v, want two whole ones with returns of 1 and 30", e)
		}
		return nil
	}))
}

func TestANewRingOfFramesThatIsTooSmallIsRefused(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", tableOf(6, `"obs": {"dtype": "int8", "shape": [2]}`))
	rows := `{"obs": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11]]}`
	r.Do("table/t/append", rows)
	err := copyT(r, "t", `{"frames": {"fields": ["obs"], "stack": 2}}`)
	r.Refused(err, fault.Conflict, "frames (obs)", "give it one of ")
	_, enough, _ := strings.Cut(err.Error(), "give it one of ")
	r.Check(copyT(r, "t", `{"frames": {"fields": ["obs"], "stack": 2, "capacity": `+enough+`}}`))
	r.Expect("table/t/scan", "", rows)
}

func TestAnAlterKeepsEveryRowThatItHasRoomForOrNamesTheRingThatWould(t *testing.T) {
	const stack, group = `{"dtype": "int8", "shape": [2]}`, `{"fields": ["obs"], "stack": 2`
	var unshared []string
	for i := range 60 {
		unshared = append(unshared, fmt.Sprintf("[%d, %d]", 2*i, 2*i+1))
	}
	for _, c := range []struct {
		ring          int
		patch, mended string // mended is empty unless the patch is refused
		size          int
	}{
		{120, `{"frames": ` + group + `}}`, "", 60},
		{120, `{"capacity": 70, "frames": ` + group + `}}`, "", 60},
		{120, `{"frames": [{"fields": ["wrist"], "stack": 2, "capacity": 200}, ` + group + `}]}`, "", 60},
		{120, `{"capacity": 30}`, "", 30},
		{120, `{"frames": ` + group + `, "capacity": 119}}`, `{"frames": ` + group + `, "capacity": %s}}`, 60},
		{120, `{"capacity": 20, "frames": ` + group + `, "capacity": 30}}`, `{"capacity": 20, "frames": ` + group + `, "capacity": %s}}`, 20},
		{60, `{"capacity": 20}`, `{"capacity": 20, "frames": ` + group + `, "capacity": %s}}`, 20},
	} {
		r := graphtest.New(t)
		journal := r.Restore()
		r.Make("table/t", tableOf(60, `"obs": `+stack+`, "wrist": `+stack, fmt.Sprintf(`"frames": %s, "capacity": %d}`, group, c.ring)))
		r.Do("table/t/append", fmt.Sprintf(`{"obs": [%s], "wrist": [%[1]s]}`, strings.Join(unshared, ",")))
		err := copyT(r, "t", c.patch)
		if c.mended != "" {
			r.Refused(err, fault.Conflict, "frames (obs)", "give it one of ")
			r.Match(r.Info("table/t"), fmt.Sprintf(`{"capacity": 60, "size": %d}`, c.ring/2))
			_, enough, _ := strings.Cut(err.Error(), "give it one of ")
			err = copyT(r, "t", fmt.Sprintf(c.mended, enough))
		}
		r.Check(err)
		restarted := graphtest.New(t)
		restarted.Restore(journal.Sets...)
		for _, r := range []*graphtest.Rig{r, restarted} {
			r.Expect("table/t/scan", "", `{"obs": [`+strings.Join(unshared[60-c.size:], ",")+`]}`)
		}
	}
}

func TestARingWhoseCapacityIsLeftOutNeverShrinks(t *testing.T) {
	const group = `"frames": {"fields": ["obs"], "stack": 2`
	for stored, want := range map[int]int{50: 110, 500: 500} {
		r := graphtest.New(t)
		journal := r.Restore()
		r.Make("table/t", tableOf(100, `"obs": {"dtype": "int8", "shape": [2]}`, fmt.Sprintf(`%s, "capacity": %d}`, group, stored)))
		r.Check(copyT(r, "t", "{"+group+"}}"))
		restarted := graphtest.New(t)
		restarted.Restore(journal.Sets...)
		if frames := string(restarted.Info("table/t")["frames"]); !strings.HasSuffix(frames, fmt.Sprintf(`"capacity":%d}`, want)) {
			t.Errorf("a ring of %d became %s, want one of %d", stored, frames, want)
		}
	}
}

func TestWhatHappensToATableDuringItsCopy(t *testing.T) {
	for name, c := range map[string]struct {
		to, patch string
		do        func(*graphtest.Rig) error
		code      fault.Code // empty for success
		want      string     // the error's words, or else members of the description
	}{
		"tuned":    {"t", `{"capacity": 300}`, func(r *graphtest.Rig) error { return r.Tune("t", []byte(`{"min_size": 201}`)) }, "", `{"min_size": 201, "size": 200}`},
		"deleted":  {"c", ``, func(r *graphtest.Rig) error { return r.Remove(graph.Table, "t") }, fault.Conflict, "deleted"},
		"altered":  {"t", `{"capacity": 300}`, func(r *graphtest.Rig) error { return copyT(r, "t", `{"capacity": 1}`) }, fault.Conflict, "altered by another call"},
		"taken":    {"c", ``, func(r *graphtest.Rig) error { return r.TryMake("table/c", tableOf(1, oneNumber)) }, fault.Conflict, "exists"},
		"given up": {"c", ``, func(*graphtest.Rig) error { return context.Canceled }, fault.Unavailable, "given up"},
		"used": {"t", `{"fields": {` + oneNumber + `}}`, func(r *graphtest.Rig) error {
			return r.TryMake("graph/g", `{"nodes": [{"id": "r", "op": "scan", "table": "t"}], "outputs": {"p": "r.pixels"}}`)
		}, fault.Conflict, "could no longer run"},
		"updated in a new end flag": {"t", `{"episodes": {"terminated": "x", "truncated": ""}}`, func(r *graphtest.Rig) error {
			r.Do("table/t/update", `{"_id": 0, "x": 1}`)
			return nil
		}, fault.Conflict, `"x" was updated`},
	} {
		t.Run(name, func(t *testing.T) {
			r := graphtest.New(t)
			r.Make("table/t", tableOf(250, largeRow))
			r.Do("table/t/append", `{"x": `+upTo(200)+`}`)
			err := r.Copy(meanwhile(func() error { return c.do(r) }), graph.CopyRequest{From: "t", To: c.to, Patch: []byte(c.patch)})
			if c.code != "" {
				r.Refused(err, c.code, c.want)
				return
			}
			r.Check(err)
			r.Match(r.Info("table/"+c.to), c.want)
			r.Refuse("table/t/sample?n=1", "", fault.NotReady, "200 of 201")
		})
	}
}

// Each writer appends rows, sets the x and the priority of each to its id, and removes every third.
func TestAltersLoseNothingOfConcurrentTraffic(t *testing.T) {
	r := graphtest.New(t)
	journal := r.Restore()
	r.Make("table/t", tableOf(1500, largeRow, `"sampler": {"kind": "prioritized"}`))
	r.Do("table/t/append", `{"x": `+upTo(300)+`}`)
	var stop atomic.Bool
	var traffic sync.WaitGroup
	do := func(path, body string, args ...any) graphtest.Reply {
		reply, err := r.Try(t.Context(), "table/t/"+path, fmt.Sprintf(body, args...))
		if err != nil {
			t.Errorf("%s: %v", path, err)
			stop.Store(true)
		}
		return reply
	}
	kept := make([][]float64, 3) // the ids that each writer has left in the table
	for w := range kept {
		traffic.Go(func() {
			for seq := 0; seq < 400 && (seq < 20 || !stop.Load()); seq++ {
				path := fmt.Sprintf("append?writer=w%d&seq=%d", w, seq)
				id, again := do(path, `{"x": 0}`).Numbers("_id"), do(path, `{"x": 0}`).Numbers("_id")
				if len(id) != 1 || !slices.Equal(id, again) {
					t.Errorf("an append got the id %v, and its retry %v", id, again)
					return
				}
				if do("update", `{"_id": %v, "x": %[1]v, "_priority": %[1]v}`, id[0]); seq%3 == 0 {
					do("remove", `{"_id": %v}`, id[0])
				} else {
					kept[w] = append(kept[w], id[0])
				}
				do("sample?n=2&fields=x", "")
			}
		})
	}
	for i := range 3 {
		r.Check(copyT(r, "t", fmt.Sprintf(`{"capacity": %d, "fields": {%s, "new%d": {"dtype": "bool", "default": true}}}`, 1501+i, largeRow, i)))
	}
	stop.Store(true)
	traffic.Wait()
	ids := strings.ReplaceAll(fmt.Sprint(slices.Sorted(slices.Values(slices.Concat(kept...)))), " ", ",")
	restarted := graphtest.New(t)
	restarted.Restore(journal.Sets...)
	for _, r := range []*graphtest.Rig{r, restarted} {
		r.Expect("table/t/scan?from=300&n=2000&fields=x", "", fmt.Sprintf(`{"_id": %s, "x": %[1]s, "_priority": %[1]s}`, ids))
		r.Expect("table/t/scan?n=300&fields=x", "", `{"x": `+upTo(300)+`}`)
	}
}
