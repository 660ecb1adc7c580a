package buffer_test

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// request is an op on a rollout's table, which can be sent to its route or be a node of a graph.
type request struct {
	op      string
	params  object
	columns map[string][]any // a ragged value is a []float64, or a string
	window  int              // the rows that each _lease stands for, if the other columns have that axis
}

// values returns a ragged field's numbers as a request has them.
func values(field string, numbers []float64) any {
	switch field {
	case "logp":
		return append([][]float64{}, slices.Collect(slices.Chunk(numbers, 2))...)
	case "text":
		var text []byte
		for _, b := range numbers {
			text = append(text, byte(b))
		}
		return string(text)
	}
	return numbers
}

func bytesOf(text string) (numbers []float64) {
	for _, b := range []byte(text) {
		numbers = append(numbers, float64(b))
	}
	return numbers
}

// body returns the columns as JSON has them. In a graph, ragged values lie end to end.
func (ro *rollout) body(q request, inGraph bool) object {
	body := object{}
	set := func(name string, column []any) {
		if body[name] = column; q.window > 0 && name != "_lease" {
			body[name] = slices.Collect(slices.Chunk(column, q.window))
		}
	}
	for name, column := range q.columns {
		set(name, column)
	}
	for _, a := range ro.axes {
		for _, field := range filter(a.fields, func(field string) bool { return q.columns[field] != nil }) {
			var rows, lengths []any
			var all []float64
			for _, value := range q.columns[field] {
				numbers := value.([]float64)
				rows, all, lengths = append(rows, values(field, numbers)), append(all, numbers...), append(lengths, len(numbers)/widthOf(field))
			}
			if set(field, rows); inGraph {
				if set("_length."+a.name, lengths); field == "text" {
					body[field] = all
				} else {
					body[field] = values(field, all)
				}
			}
		}
	}
	return body
}

// try sends a request to its route.
func (ro *rollout) try(q request) (graphtest.Reply, error) {
	query := url.Values{}
	for name, value := range q.params {
		query.Set(name, fmt.Sprint(value))
	}
	path, body := "table/t/"+q.op+"?"+query.Encode(), toJSON(ro.body(q, false))
	reply, err := ro.Try(context.Background(), path, body)
	ro.note("%s %.400s: %s%s%s %v", path, body, reply["_id"], reply["_group"], reply["_found"], err)
	return reply, err
}

func (ro *rollout) note(format string, args ...any) {
	ro.history = append(ro.history, fmt.Sprintf(format, args...))
}

// do sends a request that must succeed.
func (ro *rollout) do(q request) graphtest.Reply {
	ro.t.Helper()
	reply, err := ro.try(q)
	ro.Check(err)
	return reply
}

func (ro *rollout) refuse(q request, code fault.Code, words ...string) {
	ro.t.Helper()
	_, err := ro.try(q)
	ro.Refused(err, code, words...)
}

func column[T any](items []T) (column []any) {
	for _, item := range items {
		column = append(column, item)
	}
	return column
}

// unmodelled returns requests that would change the table in every way. They may be refused.
func (ro *rollout) unmodelled() []request {
	ids := ro.someIDs()
	requests := []request{ro.newWrite("update", ids).request, {op: "remove", columns: map[string][]any{"_id": column(ids)}}}
	for _, c := range ro.consumers {
		requests = append(requests, request{op: "consume", params: object{"consumer": c.name, "n": 3, "at_least": 1}})
		if len(c.loans) > 0 {
			q, _ := ro.newEnding(c)
			requests = append(requests, q.request)
		}
	}
	if ro.size > 0 {
		requests = append(requests, request{op: "open", params: object{"version": ro.below}}, ro.onGroups("seal"), ro.onGroups("remove"),
			request{op: "expire", params: object{"below": ro.below + 2}})
	}
	ro.random.Shuffle(len(requests), func(i, j int) { requests[i], requests[j] = requests[j], requests[i] })
	// A held append times groups out even if it fails, so it comes first, where the model can tell.
	if b := ro.newBatch(); len(ro.held(b)) == 0 && !ro.limited {
		requests = slices.Insert(requests, 0, b.request)
	}
	return requests
}

// failedGraph changes the table and then fails, which must leave no trace.
func (ro *rollout) failedGraph() {
	var list []object
	requests := ro.unmodelled()
	for i, q := range requests[:1+ro.random.IntN(len(requests))] {
		node := object{"id": fmt.Sprint("n", i), "op": q.op, "table": "t", "in": ro.body(q, true)}
		maps.Copy(node, q.params)
		list = append(list, node)
	}
	definition := toJSON(object{"nodes": append(list, object{"id": "fail", "op": "check", "in": []bool{false}, "message": "on purpose"})})
	ro.Make("graph/g", definition)
	_, err := ro.Try(context.Background(), "graph/g/run", "")
	ro.note("graph %.1000s: %v", definition, err)
	// The append may be too large, and an update may give the rows that it has added other lengths.
	if code := fault.CodeOf(err); code != fault.NotReady && (code != fault.Invalid || requests[0].op != "append") {
		ro.Refused(err, fault.Aborted)
		ro.seen["undone"]++
	}
	ro.Check(ro.Remove(graph.Graph, "g"))
}

// refusedByJournal sends requests while the log takes nothing. Those that do not fail must have changed nothing.
func (ro *rollout) refusedByJournal() {
	ro.journal.Refusal = fault.OutOfSpace
	defer func() { ro.journal.Refusal = nil }()
	ro.note("the log refuses")
	for _, q := range append(ro.unmodelled(), request{op: "clear"}) {
		if q.op != "renew" { // which may change only the time, and that is not logged
			_, _ = ro.try(q)
		}
	}
}
