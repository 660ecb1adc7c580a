package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// pipeline is generators, scorers and trainers around one table. They act one at a time, and the engine settles after each.
type pipeline struct {
	*graphtest.Rig
	t       *testing.T
	random  *rand.Rand
	workers []*worker
	size    int // of a group; 0 for none
	ragged  bool
	fed     int // the appends and opens that have succeeded
	seen    map[string]int
}

// stage is a consumer. All its workers ask for the same.
type stage struct {
	name, writes string // the late field that it acks with
	least        int
	budget       string
}

// worker is a generator, or works for a stage.
type worker struct {
	stage      *stage
	path, body string // of its last request
	waiting    *graphtest.Pending
	batch      graphtest.Reply // which it has yet to ack
	owed       []float64       // the group of each row that it has yet to append
	sending    int             // how many of those its request has
}

// However they are sized, the workers never all wait, and an append or an open is a conflict only if no consumer could let it through.
func TestSomeWaiterCanAlwaysGoOnOrFails(t *testing.T) {
	seen := runTrials(t, 400, func(tr *trial) {
		synctest.Test(tr.t, func(t *testing.T) {
			p := newPipeline(t, tr.random, tr.seen)
			for range 80 {
				free := filter(p.workers, func(w *worker) bool { return w.waiting == nil })
				if len(free) == 0 {
					t.Fatalf("all wait for ever: %+v", p.Waiters())
				}
				fed := p.fed
				for _, refused := range p.act(pick(p.random, free...)) {
					p.checkConflict(refused, fed)
				}
			}
		})
	})
	if seen != nil {
		checkCounts(t, seen, []string{
			"append waited", "open waited", "consume waited", "conflict of append", "conflict of open", "conflict over an axis", "conflict with a scorer",
		}, 20)
	}
}

func newPipeline(t *testing.T, random *rand.Rand, seen map[string]int) *pipeline {
	p := &pipeline{Rig: graphtest.On(t, host.New(0), graph.Limits{}), t: t, random: random, ragged: random.IntN(3) == 0, seen: seen}
	fields, consumers := object{"x": object{"dtype": "int32"}}, object{}
	table := object{"capacity": 6 + random.IntN(8), "fields": fields, "consumers": consumers}
	if p.ragged {
		fields["ids"], table["ragged"] = object{"dtype": "int32", "ragged": "tokens"}, object{"tokens": object{"capacity": 10 + random.IntN(12)}}
	}
	stages := pick(random, []string{"train"}, []string{"reward", "train"}, []string{"reward", "train", "log"}, []string{"ref", "reward", "train"}, []string{"ref", "reward", "train"})
	switch random.IntN(5) {
	case 0:
		table["episodes"], table["sequence"] = object{"terminated": "", "truncated": ""}, object{"length": 2 + random.IntN(2)}
		stages = []string{"train", "log"}[:1+random.IntN(2)]
	case 1, 2, 3:
		p.size = 2 + random.IntN(2)
		groups := object{"size": p.size, "min": 1 + random.IntN(p.size)}
		if table["groups"] = groups; random.IntN(2) == 0 {
			groups["max_open"] = 2 + random.IntN(3)
		}
	}
	needs := []string{}
	for _, name := range stages {
		s := &stage{name: name, least: 1 + random.IntN(pick(random, 2, 4, 8))}
		keys := object{"needs": needs, "order": pick(random, "oldest", "oldest", "newest"), "passes": pick(random, 1, 1, 2), "hold": name == "train" || random.IntN(3) > 0}
		if name == "ref" || name == "reward" {
			s.writes, fields[name], needs = name, object{"dtype": "float32", "late": true}, append(slices.Clone(needs), name)
		}
		if s.writes != "" || random.IntN(2) == 0 {
			keys["lease"] = "1h"
		}
		if p.size > 0 && random.IntN(2) == 0 {
			keys["by"], s.least = "group", (s.least+1)/2
		}
		if p.ragged && random.IntN(3) == 0 {
			s.budget = fmt.Sprint("&budget=tokens:", 4+random.IntN(16))
		}
		consumers[name] = keys
		for range 1 + random.IntN(2) {
			p.workers = append(p.workers, &worker{stage: s})
		}
	}
	for range 1 + random.IntN(3) {
		p.workers = append(p.workers, new(worker))
	}
	t.Log(toJSON(table))
	p.Make("table/t", toJSON(table))
	return p
}

// act lets a worker that is not waiting do its next thing. It returns the generators that then have a conflict.
func (p *pipeline) act(w *worker) (refused []worker) {
	switch {
	case w.batch != nil:
		w.path, w.body = "ack?consumer="+w.stage.name, fmt.Sprintf(`{"_id": %s, "_lease": %s`, w.batch["_id"], w.batch["_lease"])
		if w.stage.writes != "" {
			w.body += fmt.Sprintf(`, %q: %s`, w.stage.writes, w.batch["x"])
		}
		w.body, w.batch = w.body+"}", nil
	case w.stage != nil:
		w.path, w.body = fmt.Sprintf("consume?consumer=%s&n=%d&at_least=%d%s", w.stage.name, w.stage.least+p.random.IntN(2), w.stage.least, w.stage.budget), ""
	case len(w.owed) == 0 && p.size > 0 && p.random.IntN(3) > 0:
		w.path, w.body = fmt.Sprint("open?n=", 1+p.random.IntN(2)), ""
	default:
		w.path, w.body = "append?", p.newRows(w)
	}
	w.waiting = p.Send("table/t/"+w.path+"&"+waits, w.body)
	synctest.Wait()
	if op, _, _ := strings.Cut(w.path, "?"); !w.waiting.Ended() {
		p.t.Log("waits:", w.path, w.body)
		p.seen[op+" waited"]++
	}
	for _, w := range filter(p.workers, func(w *worker) bool { return w.waiting != nil && w.waiting.Ended() }) {
		if p.collect(w) == fault.Conflict {
			refused = append(refused, *w)
		}
	}
	return refused
}

func (p *pipeline) newRows(w *worker) string {
	n, rows := 1+p.random.IntN(5), object{}
	if len(w.owed) > 0 {
		n = min(n, len(w.owed))
		rows["_group"], w.sending = w.owed[:n], n
	} else if p.size > 0 {
		n = p.size * (1 + p.random.IntN(2))
	}
	var streams []int
	var ids [][]int
	for range n {
		streams, ids = append(streams, p.random.IntN(2)), append(ids, make([]int, p.random.IntN(5)))
	}
	if rows["x"], rows["_stream"] = streams, streams; p.ragged {
		rows["ids"] = ids
	}
	return toJSON(rows)
}

// collect gives a worker its answer, and returns the code if that is an error.
func (p *pipeline) collect(w *worker) fault.Code {
	answer, err := w.waiting, w.waiting.Err()
	sent := w.sending
	if w.waiting, w.sending = nil, 0; err != nil {
		p.t.Log("fails:", w.path, w.body, err)
		code := fault.CodeOf(err)
		if code == fault.Invalid && w.stage != nil && w.stage.least > 1 {
			w.stage.least--
		} else if w.stage != nil || code != fault.Invalid && code != fault.Conflict {
			p.t.Fatal(err)
		}
		return code
	}
	reply := answer.Reply()
	p.t.Log("gets:", w.path, w.body, reply["_id"], reply["_group"])
	switch w.owed = w.owed[sent:]; {
	case reply["_lease"] != nil:
		w.batch = reply
	case strings.HasPrefix(w.path, "open"):
		w.owed = slices.Repeat(reply.Numbers("_group"), p.size)
	}
	if w.stage == nil {
		p.fed++
	}
	return ""
}

// checkConflict lets every stage do all that it can, after which the refused request must still lack room.
// That says nothing if another generator has got through, as the next in line may.
func (p *pipeline) checkConflict(refused worker, fed int) {
	for {
		i := slices.IndexFunc(p.workers, func(w *worker) bool { return w.stage != nil && w.waiting == nil })
		if i < 0 {
			break
		}
		p.act(p.workers[i])
	}
	if p.fed > fed {
		return
	}
	_, err := p.Try(p.t.Context(), "table/t/"+refused.path, refused.body)
	if code := fault.CodeOf(err); code != fault.NotReady && code != fault.Conflict {
		p.t.Fatalf("%s %s was a conflict, but the consumers could go on, and now it gets: %v", refused.path, refused.body, err)
	}
	op, _, _ := strings.Cut(refused.path, "?")
	p.seen["conflict of "+op]++
	if info := p.Info("table/t"); op == "append" && info.Numbers("size")[0]+6 <= info.Numbers("capacity")[0] && info["holes"] == nil {
		p.seen["conflict over an axis"]++
	}
	if p.workers[0].stage.writes != "" {
		p.seen["conflict with a scorer"]++
	}
}
