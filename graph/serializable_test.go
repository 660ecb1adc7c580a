package graph_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// bankState is the one row of the tables a and b, and the number of rows appended to the table ledger.
type bankState struct{ a, b, entries int64 }

// bankReply holds a reply's tensors, each of one element.
type bankReply struct {
	A, B, X, Entry [1]int64
	Code           string
}

// bankCall is a request, with its meaning in a model that does one thing at a time.
type bankCall struct {
	path, body string
	model      func(bankState) (bankState, bankReply)
}

// The graphs name their tables in different orders, so that locking them as they come would deadlock.
var bankGraphs = map[string]string{
	"transfer": `{"inputs": {"amount": {"dtype": "int64"}, "ok": {"dtype": "bool"}}, "nodes": [
		{"id": "a", "op": "get", "table": "a", "in": {"_id": [0]}},
		{"id": "less", "op": "sub", "in": ["a.x", "amount"]},
		{"id": "debit", "op": "update", "table": "a", "in": {"_id": [0], "x": "less"}},
		{"id": "entry", "op": "append", "table": "ledger", "in": {"x": "amount"}},
		{"id": "b", "op": "get", "table": "b", "in": {"_id": [0]}},
		{"id": "more", "op": "add", "in": ["b.x", "amount"]},
		{"id": "credit", "op": "update", "table": "b", "in": {"_id": [0], "x": "more"}},
		{"id": "gate", "op": "check", "in": ["ok"], "message": "declined"}
	], "outputs": {"a": "debit.x", "b": "credit.x", "entry": "entry._id"}}`,
	"swap": `{"nodes": [
		{"id": "b", "op": "get", "table": "b", "in": {"_id": [0]}},
		{"id": "a", "op": "update", "table": "a", "in": {"_id": [0], "x": "b.x"}},
		{"id": "set", "op": "update", "table": "b", "in": {"_id": [0], "x": "a.x"}}
	], "outputs": {"a": "a.x", "b": "set.x"}}`,
	"audit": `{"nodes": [
		{"id": "b", "op": "sample", "table": "b", "n": 1},
		{"id": "a", "op": "scan", "table": "a"}
	], "outputs": {"a": "a.x", "b": "b.x"}}`,
}

func (s bankState) balances() bankReply { return bankReply{A: [1]int64{s.a}, B: [1]int64{s.b}} }

var (
	bankSwap = bankCall{"graphs/swap/run", "", func(s bankState) (bankState, bankReply) {
		return bankState{s.b, s.a, s.entries}, s.balances()
	}}
	bankAudit = bankCall{"graphs/audit/run", "", func(s bankState) (bankState, bankReply) { return s, s.balances() }}
)

func bankTransfer(amount int64, ok bool) bankCall {
	return bankCall{"graphs/transfer/run", fmt.Sprintf(`{"amount": %d, "ok": %t}`, amount, ok), func(s bankState) (bankState, bankReply) {
		if !ok {
			return s, bankReply{Code: "aborted"}
		}
		reply := s.balances()
		reply.Entry[0] = s.entries
		return bankState{s.a - amount, s.b + amount, s.entries + 1}, reply
	}}
}

// bankOverwrite goes through a table's own route, beside the graphs.
func bankOverwrite(value int64) bankCall {
	return bankCall{"tables/a/update", fmt.Sprintf(`{"_id": [0], "x": [%d]}`, value), func(s bankState) (bankState, bankReply) {
		return bankState{value, s.b, s.entries}, bankReply{X: [1]int64{s.a}}
	}}
}

var bankModel = porcupine.Model{
	Init: func() any { return bankState{} },
	Step: func(state, call, reply any) (bool, any) {
		next, want := call.(bankCall).model(state.(bankState))
		return reply == want, next
	},
}

// recorder keeps the history of concurrent calls.
type recorder struct {
	clock   atomic.Int64
	mu      sync.Mutex
	history []porcupine.Operation
}

// begin records that a call is sent, and end that it is answered.
func (r *recorder) begin(call any) (end func(reply any)) {
	sent := r.clock.Add(1)
	return func(reply any) {
		answered := r.clock.Add(1)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.history = append(r.history, porcupine.Operation{Input: call, Call: sent, Output: reply, Return: answered})
	}
}

// overlapped reports whether another call began or ended during one.
func overlapped(operation porcupine.Operation) bool { return operation.Return > operation.Call+1 }

// bank is a server, and the history of the calls that were made to it.
type bank struct {
	recorder
	t      *testing.T
	engine *graph.Engine
	server *httptest.Server
}

func openBank(t *testing.T) *bank {
	dev := devicetest.Device(t)
	b := &bank{t: t, engine: graph.New(graph.Config{Host: host.New(1 << 20), Device: func(string) (device.Device, error) { return dev, nil }})}
	t.Cleanup(func() { graphtest.Close(t, b.engine) })
	handler := api.New(api.Config{Engine: b.engine})
	handler.Start(nil, nil)
	b.server = httptest.NewServer(handler)
	t.Cleanup(b.server.Close)
	for _, name := range []string{"a", "b", "ledger"} {
		if _, err := b.engine.Define(graph.Table, name, []byte(`{"capacity": 1, "fields": {"x": {"dtype": "int64"}}}`)); err != nil {
			t.Fatal(err)
		}
	}
	for name, definition := range bankGraphs {
		if _, err := b.engine.Define(graph.Graph, name, []byte(definition)); err != nil {
			t.Fatal(err)
		}
	}
	b.post("tables/a/append", `{"x": 0}`)
	b.post("tables/b/append", `{"x": 0}`)
	return b
}

func (b *bank) post(path, body string) (reply bankReply) {
	response, err := b.server.Client().Post(b.server.URL+"/v1/"+path, "application/json", strings.NewReader(body))
	if err != nil {
		b.t.Error(err)
		return reply
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&reply)
	if err != nil || response.StatusCode != http.StatusOK && reply.Code != "aborted" {
		b.t.Errorf("%s: %s, %v", path, response.Status, err)
	}
	return reply
}

func (b *bank) do(call bankCall) {
	end := b.begin(call)
	end(b.post(call.path, call.body))
}

func (b *bank) overlaps() (count int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, operation := range b.history {
		if overlapped(operation) {
			count++
		}
	}
	return count
}

func TestConcurrentRunsOverHTTPAreStrictlySerializable(t *testing.T) {
	const seed, clients, leastOverlaps = 1, 6, 2000
	b := openBank(t)
	for round := uint64(0); b.overlaps() < leastOverlaps && !t.Failed(); round++ {
		var running sync.WaitGroup
		for client := range uint64(clients) {
			random := rand.New(rand.NewPCG(seed, round*clients+client))
			running.Go(func() {
				for range 50 {
					n := 1 + random.Int64N(1<<40)
					calls := []bankCall{bankTransfer(n, true), bankTransfer(n, false), bankSwap, bankAudit, bankOverwrite(n)}
					b.do(calls[random.IntN(len(calls))])
				}
			})
		}
		running.Wait()
	}
	if !porcupine.CheckOperations(bankModel, b.history) {
		t.Errorf("seed %d: no order of the %d calls explains their replies", seed, len(b.history))
	}
}

func TestTheCheckerRejectsRunsWithoutLocking(t *testing.T) {
	for name, c := range map[string]struct {
		intruders []bankCall // sent between each two nodes of a transfer
		accepted  bool
	}{
		"alone":         {nil, true},
		"half is seen":  {[]bankCall{bankAudit}, false},
		"a lost update": {[]bankCall{bankTransfer(1000, true)}, false},
	} {
		t.Run(name, func(t *testing.T) {
			b := openBank(t)
			var intruding atomic.Bool
			graph.WithoutLocking(b.engine, func() {
				if intruding.CompareAndSwap(false, true) {
					defer intruding.Store(false)
					for _, call := range c.intruders {
						b.do(call)
					}
				}
			})
			b.do(bankTransfer(5, true))
			if accepted := porcupine.CheckOperations(bankModel, b.history); accepted != c.accepted {
				t.Errorf("the history of %d calls was accepted: %t, want %t", len(b.history), accepted, c.accepted)
			}
		})
	}
}
