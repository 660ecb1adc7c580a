package buffer_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// twins gives two engines the same random requests. One has its table altered or restored again and again, in the midst
// of those, and the other is never altered. No reply may tell them apart.
type twins struct {
	*testing.T
	random       *rand.Rand
	kind         twinKind
	still, moved *graphtest.Rig
	clock        graphtest.Clock
	leases       []twinLease
	ids, groups  int // how many have been given out
	counts       map[string]int
}

// twinLease is the body of an ack, for each twin.
type twinLease struct {
	consumer string
	bodies   [2]string
}

type twinKind struct {
	name, keys      string
	ragged, grouped bool
	consumers       []string
}

const (
	lateReward   = `"x": {"dtype": "int32"}, "reward": {"dtype": "float32", "late": true}`
	raggedFields = `"ids": {"dtype": "int32", "ragged": "tokens"}, "ref": {"dtype": "int8", "shape": [2], "ragged": "tokens", "late": true}, "text": {"dtype": "string"}`
	tightAxes    = `"ragged": {"tokens": {"capacity": 60, "max": 6}, "text": {"capacity": 90}}`
	scorer       = `"score": {"needs": [], "lease": "1m", "attempts": 2}`
	watcher      = `"watch": {"needs": [], "hold": false, "lease": "1m", "attempts": 1, "order": "newest"}`
)

var twinKinds = []twinKind{
	{"ragged", tightAxes, true, false, nil},
	{"queue", tightAxes + `, "sampler": {"kind": "fifo"}`, true, false, nil},
	{"rows", tightAxes + `, "sampler": {"kind": "prioritized"}, "consumers": {` + scorer + `, ` + watcher + `,
		"train": {"needs": ["reward"], "order": "priority", "passes": 2, "hold": false}}`, true, false, []string{"score", "watch", "train"}},
	{"groups", tightAxes + `, "groups": {"size": 3, "min": 2, "timeout": "1m", "max_open": 9}, "consumers": {` + scorer + `,
		"train": {"needs": ["reward"], "by": "group", "order": "random", "lease": "1m"}}`, true, true, []string{"score", "train"}},
	{"windows", tightAxes + `, "episodes": {"terminated": "", "truncated": "", "reward": ""}, "sequence": {"length": 2},
		"consumers": {` + watcher + `, "train": {"needs": [], "stride": 2}}`, true, false, []string{"watch", "train"}},
	{"pool", `"evict": "lowest", "consumers": {"score": {"needs": [], "lease": "1m", "hold": false}, ` + watcher + `}`, false, false, []string{"score", "watch"}},
}

func (k twinKind) fields(more string) string {
	if k.ragged {
		return "{" + lateReward + ", " + raggedFields + more + "}"
	}
	return "{" + lateReward + more + "}"
}

func newTwins(t *testing.T, kind twinKind) *twins {
	w := &twins{T: t, kind: kind, random: rand.New(rand.NewPCG(1, 0)), counts: map[string]int{}}
	w.still, w.moved = w.newRig(), w.newRig()
	return w
}

func (w *twins) newRig() *graphtest.Rig {
	cpu, dev := host.New(0), devicetest.Device(w)
	return graphtest.Of(w, graph.Config{Host: cpu, Clock: &w.clock, Logger: slog.New(slog.DiscardHandler), Device: func(name string) (device.Device, error) {
		return map[bool]device.Device{true: cpu, false: dev}[name == "cpu"], nil
	}})
}

func (w *twins) makeTables() {
	for _, r := range []*graphtest.Rig{w.still, w.moved} {
		r.Make("table/t", fmt.Sprintf(`{"capacity": 24, "fields": %s, %s}`, w.kind.fields(""), w.kind.keys))
	}
}

// send gives each twin its body, or both the only one. It returns their replies, which are nil if both refuse.
func (w *twins) send(path string, bodies ...string) (still, moved graphtest.Reply) {
	w.Helper()
	still, want := w.still.Try(w.Context(), "table/t/"+path, bodies[0])
	moved, got := w.moved.Try(w.Context(), "table/t/"+path, bodies[len(bodies)-1])
	if (want == nil) != (got == nil) || want != nil && (fault.CodeOf(got) != fault.CodeOf(want) || fault.CodeOf(want) == fault.Invalid) {
		w.Fatalf("%s %s: got %v, want %v", path, bodies[0], got, want)
	}
	w.same(path, moved, still, "_lease")
	if op, _, _ := strings.Cut(path, "?"); want == nil && (still["_found"] == nil || slices.Contains(still.Numbers("_found"), 1)) {
		w.counts[op]++
	}
	return still, moved
}

func (w *twins) same(what string, got, want graphtest.Reply, but ...string) {
	w.Helper()
	for name := range want {
		if !slices.Contains(but, name) && !reflect.DeepEqual(got[name], want[name]) {
			w.Fatalf("%s: %s is %s, want %s", what, name, got[name], want[name])
		}
	}
}

func (w *twins) steps(n int, format string) string {
	steps := make([]string, n)
	for i := range steps {
		steps[i] = fmt.Sprintf(format, w.random.IntN(100))
	}
	return "[" + strings.Join(steps, ",") + "]"
}

func (w *twins) appendRows() {
	n, more := 1+w.random.IntN(3), ""
	if w.kind.ragged {
		var ids, texts []string
		for range n {
			ids, texts = append(ids, w.steps(w.random.IntN(7), "%d")), append(texts, `"`+strings.Repeat("é", w.random.IntN(4))+fmt.Sprint(w.random.IntN(10))+`"`)
		}
		more = fmt.Sprintf(`, "ids": [%s], "text": [%s]`, strings.Join(ids, ","), strings.Join(texts, ","))
	}
	if w.random.IntN(2) == 0 {
		more += `, "reward": ` + w.steps(n, "%d")
	}
	if w.kind.grouped {
		more += `, "_group": ` + list(slices.Repeat([]int{w.recent(w.groups, 3)}, n))
	} else if w.kind.name == "windows" {
		more += `, "_stream": ` + list(slices.Repeat([]int{w.random.IntN(2)}, n))
	}
	reply, _ := w.send("append", `{"x": `+w.steps(n, "%d")+more+"}")
	for _, id := range reply.Numbers("_id") {
		w.ids = max(w.ids, int(id)+1)
	}
}

// recent returns one of the last few numbers below end.
func (w *twins) recent(end, few int) int { return max(0, end-1-w.random.IntN(few)) }

func (w *twins) update() {
	id := w.recent(w.ids, 20)
	row, _ := w.send("get", fmt.Sprintf(`{"_id": [%d]}`, id))
	values := []string{`"reward": ` + w.steps(1, "%d")}
	if w.kind.ragged {
		length := int(row.Numbers("_length.tokens")[0])
		values = append(values, `"ids": [`+w.steps(length, "%d")+"]", `"ref": [`+w.steps(length, "[%d, 1]")+"]", values[0]+`, "ref": [`+w.steps(length, "[%d, 2]")+"]")
	}
	if row["_priority"] != nil {
		values = append(values, `"_priority": `+w.steps(1, "%d"))
	}
	w.send("update", fmt.Sprintf(`{"_id": [%d], %s}`, id, values[w.random.IntN(len(values))]))
}

func (w *twins) consume() {
	lease := twinLease{consumer: w.kind.consumers[w.random.IntN(len(w.kind.consumers))]}
	still, moved := w.send(fmt.Sprintf("consume?consumer=%s&n=3&at_least=1&seed=%d", lease.consumer, w.random.IntN(100)), "")
	for i, reply := range []graphtest.Reply{still, moved} {
		lease.bodies[i] = fmt.Sprintf(`{"_id": %s, "_lease": %s`, reply["_id"], reply["_lease"])
	}
	if still["_lease"] != nil {
		w.leases = append(w.leases, lease)
	}
}

func (w *twins) endLease() {
	if len(w.leases) == 0 {
		return
	}
	lease, end := w.leases[w.recent(len(w.leases), 3)], "}"
	path := []string{"ack?", "ack?", "ack?", "renew?", "release?", "release?failed=true&"}[w.random.IntN(6)]
	if path == "ack?" && lease.consumer == "score" {
		end = `, "reward": ` + w.steps(strings.Count(lease.bodies[0], ",")/2+1, "%d") + "}"
	}
	w.send(path+"consumer="+lease.consumer, lease.bodies[0]+end, lease.bodies[1]+end)
}

func (w *twins) changeGroups() {
	switch group := fmt.Sprintf(`{"_group": [%d]}`, w.recent(w.groups, 6)); w.random.IntN(12) {
	case 0:
		w.send("remove", group)
	case 1, 2:
		w.send("seal", group)
	case 3:
		w.send(fmt.Sprint("expire?below=", w.recent(w.groups, 6)/2), "")
	default:
		if reply, _ := w.send(fmt.Sprint("open?version=", w.recent(w.groups, 4)), ""); reply != nil {
			w.groups++
		}
	}
}

// request sends one random request.
func (w *twins) request() {
	switch roll := w.random.IntN(100); {
	case roll < 30:
		w.appendRows()
	case roll < 45:
		w.update()
	case roll < 48:
		w.send("remove", fmt.Sprintf(`{"_id": [%d]}`, w.recent(w.ids, 12)))
	case roll < 50:
		w.clock.Advance(2 * time.Minute) // past every deadline, whenever its time began
	case roll < 51:
		w.send("clear", "")
	case roll < 60 && w.kind.grouped:
		w.changeGroups()
	case roll < 63 || w.kind.consumers == nil:
		w.send(fmt.Sprint("sample?n=1&seed=", roll), "")
	case roll < 82:
		w.consume()
	default:
		w.endLease()
	}
}

// meanwhile returns the context of a copy, between whose steps requests go on for a while.
func (w *twins) meanwhile() context.Context {
	left := w.random.IntN(30)
	return between{context.Background(), func() {
		for ; left > 0 && w.random.IntN(2) == 0 && !holdsWriters(w.moved); left-- {
			w.request()
			w.counts["meanwhile"]++
		}
	}}
}

func (w *twins) compare() {
	w.Helper()
	w.moved.Check(w.moved.Engine.Check())
	w.send("scan?n=100", "")
	w.same("the description", w.moved.Info("table/t"), w.still.Info("table/t"), "epoch", "timeline", "fields", "ragged", "bytes", "device", "age")
}

// alter gives the table other fields beside its own, and checks their defaults.
func (w *twins) alter(round int) {
	more := fmt.Sprintf(`, "new%d": {"dtype": "int8", "default": 5}`, round)
	if w.kind.ragged {
		more = fmt.Sprintf(`, "new%d": {"dtype": "int8", "ragged": "tokens", "default": 5}, "note%[1]d": {"dtype": "string", "default": "ab"}`, round)
	}
	patch := fmt.Sprintf(`{"device": %s, "fields": %s}`, []string{`"cpu"`, "null"}[w.random.IntN(2)], w.kind.fields(more))
	w.moved.Check(w.moved.Copy(w.meanwhile(), graph.CopyRequest{From: "t", To: "t", Patch: []byte(patch)}))
	rows := w.moved.Do("table/t/scan?n=100", "")
	values, notes := rows.Numbers(fmt.Sprint("new", round)), string(rows[fmt.Sprint("note", round)])
	if slices.ContainsFunc(values, func(value float64) bool { return value != 5 }) ||
		w.kind.ragged && (len(values) != len(rows.Numbers("ids")) || strings.Count(notes, `"ab"`) != len(rows.Numbers("_id"))) {
		w.Fatalf("the new fields are %v and %s, for the ids %s", values, notes, rows["ids"])
	}
}

func (w *twins) restore() {
	var saved graphtest.Journal
	w.moved.Check(w.moved.Checkpoint(w.meanwhile(), nil, nil, saved.Keep))
	w.moved.Check(w.moved.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{Replace: true}))
	if w.kind.consumers != nil { // a restore ends leases, open groups and streams, so the other has one too, with no requests in its midst
		w.still.Check(w.still.RestoreCheckpoint(w.still.TakeCheckpoint(nil), graph.RestoreOptions{Replace: true}))
	}
}

func TestNoReplyShowsThatRolloutsWereAlteredOrRestored(t *testing.T) {
	for _, kind := range twinKinds {
		t.Run(kind.name, func(t *testing.T) {
			w := newTwins(t, kind)
			journal := w.moved.Restore()
			w.makeTables()
			defer buffer.CopyInSteps(1+w.random.IntN(6), 100)()
			for round := range 40 {
				for range 15 {
					w.request()
				}
				if round%3 == 2 {
					w.restore()
				} else {
					w.alter(round)
				}
				w.compare()
			}
			w.moved = w.newRig()
			w.moved.Restore(journal.Sets...)
			w.compare()
			if w.counts["meanwhile"] < 50 || w.counts["append"] < 15 || w.counts["update"] < 10 || kind.consumers != nil && w.counts["ack"] == 0 {
				t.Errorf("too little was done: %v", w.counts)
			}
		})
	}
}

func TestASmallerAxisKeepsTheNewestRowsThatFitAtTheEndOfTheCopy(t *testing.T) {
	w := newTwins(t, twinKinds[0])
	w.makeTables()
	defer buffer.CopyInSteps(1+w.random.IntN(6), 100)()
	for round := range 40 {
		for range 15 {
			w.request()
		}
		tokens, name := 6+w.random.IntN(100), fmt.Sprint("c", round)
		patch := fmt.Appendf(nil, `{"ragged": {"tokens": {"capacity": %d}, "text": {"capacity": %d}}}`, tokens, 90+w.random.IntN(50))
		w.moved.Check(w.moved.Copy(w.meanwhile(), graph.CopyRequest{From: "t", To: name, Patch: patch}))
		got := w.moved.Do("table/"+name+"/scan?n=100", "")
		first := append(got.Numbers("_id"), float64(w.ids))[0]
		w.same(name, got, w.still.Do(fmt.Sprintf("table/t/scan?n=100&from=%.0f", first), ""))
		// Removed rows keep their room, so only a run of ids with none missing shows that one more row would have fitted.
		more := w.still.Do(fmt.Sprintf("table/t/scan?n=100&from=%.0f", max(0, first-1)), "")
		if n := len(more.Numbers("_id")); n > len(got.Numbers("_id")) && n == w.ids-int(first)+1 && len(more.Numbers("ids")) <= tokens {
			t.Fatalf("an axis of %d has the rows %s, and has room for those with the lengths %s", tokens, got["_id"], more["_length.tokens"])
		}
	}
}
