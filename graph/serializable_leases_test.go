package graph_test

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// A library is a table whose consumer borrows each of its books for some passes, and notes a number in it with each ack.
const books, bookPasses, bookAttempts, loanTicks = 5, 4, 3, 2

type book struct {
	passes, failures, note int
	lease, due             int // the lease is 0 unless its holder can still ack
	out, removed           bool
}

type libraryState struct {
	books [books]book
	now   int
}

// libraryCall is a request, a "tick" of the clock, or the "expiry" that a timer sets off.
type libraryCall struct {
	op              string
	id, lease, note int
	failed          bool
}

// libraryReply is what a call gave. The id is -1 for a consume that was not ready, as is the note of a removed book.
type libraryReply struct {
	id, lease int
	found     bool
	notes     [books]int
}

func (b *book) fail() {
	b.out, b.failures = false, b.failures+1
	b.removed = b.failures == bookAttempts
}

// next returns the book that a consume gets, or -1.
func (s *libraryState) next() int {
	first := -1
	for id, b := range s.books {
		if !b.out && !b.removed && b.passes < bookPasses && (first < 0 || b.passes < s.books[first].passes) {
			first = id
		}
	}
	return first
}

// step does a call, and returns its reply. Only the lease, which is random, is taken from the real one.
func (s *libraryState) step(call libraryCall, lease int) (reply libraryReply) {
	switch call.op {
	case "tick":
		s.now++
	case "expiry":
		for id, b := range s.books {
			if b.out && b.due <= s.now {
				s.books[id].fail()
			}
		}
	case "scan":
		for id, b := range s.books {
			if reply.notes[id] = b.note; b.removed {
				reply.notes[id] = -1
			}
		}
	case "consume":
		if reply.id = s.next(); reply.id >= 0 {
			b := &s.books[reply.id]
			b.lease, b.out, b.due, reply.lease = lease, true, s.now+loanTicks, lease
		}
	default:
		b := &s.books[call.id]
		if reply.found = !b.removed && b.lease == call.lease; reply.found {
			b.end(call, s.now)
		}
	}
	return reply
}

func (b *book) end(call libraryCall, now int) {
	switch call.op {
	case "ack":
		*b = book{passes: b.passes + 1, note: call.note}
	case "renew":
		b.out, b.due = true, now+loanTicks
	case "release":
		if b.out && call.failed {
			b.fail()
		}
		b.out, b.lease = false, 0
	}
}

var libraryModel = porcupine.Model{
	Init: func() any { return libraryState{} },
	Step: func(state, call, reply any) (bool, any) {
		s := state.(libraryState)
		want := s.step(call.(libraryCall), reply.(libraryReply).lease)
		return reply == want, s
	},
}

// library is also its engine's clock, so that the history has each expiry as a call of its own.
type library struct {
	*graphtest.Rig
	graphtest.Clock
	recorder
	t       *testing.T
	endTick func() // records the tick in progress, once
}

func openLibrary(t *testing.T) *library {
	l := &library{t: t}
	config := graphtest.Config(t, devicetest.Device(t))
	config.Clock = l
	l.Rig = graphtest.Of(t, config)
	l.Make("table/t", fmt.Sprintf(`{"capacity": %d, "fields": {"note": {"dtype": "int64"}}, "consumers": {"c": {"passes": %d, "attempts": %d, "lease": "%ds"}}}`,
		books, bookPasses, bookAttempts, loanTicks))
	l.Do("table/t/append", `{"note": [0, 0, 0, 0, 0]}`)
	return l
}

func (l *library) AfterFunc(d time.Duration, f func()) func() bool {
	return l.Clock.AfterFunc(d, func() {
		l.endTick()
		end := l.begin(libraryCall{op: "expiry"})
		runtime.Gosched()
		f()
		end(libraryReply{})
	})
}

// tick moves the clock on by a second. Only one goroutine may call it.
func (l *library) tick() {
	end := l.begin(libraryCall{op: "tick"})
	l.endTick = sync.OnceFunc(func() { end(libraryReply{}) })
	l.Advance(time.Second)
	l.endTick()
}

func (l *library) do(call libraryCall) (reply libraryReply) {
	query, body := "?consumer=c", fmt.Sprintf(`{"_id": [%d], "_lease": [%d]}`, call.id, call.lease)
	switch call.op {
	case "scan":
		query, body, reply.notes = "", "", [books]int(slices.Repeat([]int{-1}, books))
	case "consume":
		query, body, reply.id = query+"&n=1", "", -1
	case "ack":
		body = fmt.Sprintf(`{"_id": [%d], "_lease": [%d], "note": [%d]}`, call.id, call.lease, call.note)
	case "release":
		query += fmt.Sprint("&failed=", call.failed)
	}
	end := l.begin(call)
	runtime.Gosched()
	got, err := l.Try(l.t.Context(), "table/t/"+call.op+query, body)
	if err != nil && (call.op != "consume" || !errors.Is(err, fault.NotReady)) {
		l.t.Error(err)
	}
	for i, id := range got.Numbers("_id") {
		switch call.op {
		case "scan":
			reply.notes[int(id)] = int(got.Numbers("note")[i])
		case "consume":
			reply.id, reply.lease = int(id), int(got.Numbers("_lease")[0])
		}
	}
	reply.found = slices.Contains(got.Numbers("_found"), 1)
	end(reply)
	return reply
}

// work makes random calls, mostly about the book that it borrowed last, whether or not it still has it.
func (l *library) work(random *rand.Rand, ticks bool) {
	var loan libraryReply
	for range 30 {
		op := []string{"consume", "consume", "ack", "ack", "renew", "release", "scan"}[random.IntN(7)]
		if ticks && random.IntN(2) == 0 {
			l.tick()
		}
		reply := l.do(libraryCall{op: op, id: loan.id, lease: cmp.Or(loan.lease, 1), note: 1 + random.IntN(1<<20), failed: random.IntN(2) == 0})
		if reply.lease != 0 {
			loan = reply
		}
	}
}

func TestConcurrentLeasesAreLinearizable(t *testing.T) {
	const workers, least = 4, 100
	seen := map[string]int{}
	enough := func() bool {
		return !slices.ContainsFunc([]string{"ack", "renew", "release", "stale", "expired", "overlapped expiry"}, func(event string) bool { return seen[event] < least })
	}
	for seed := uint64(0); !enough() && !t.Failed(); seed++ {
		if seed == 10_000 {
			t.Fatalf("too little has happened: %v", seen)
		}
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			l := openLibrary(t)
			var running sync.WaitGroup
			for worker := range uint64(workers) {
				running.Go(func() { l.work(rand.New(rand.NewPCG(seed, worker)), worker == 0) })
			}
			running.Wait()
			if !porcupine.CheckOperations(libraryModel, l.history) {
				t.Fatalf("no order of these calls explains their replies: %+v", l.history)
			}
			seen["expired"] += int(l.Info("table/t").Member("consumers").Member("c").Numbers("expired")[0])
			for _, operation := range l.history {
				switch call := operation.Input.(libraryCall); {
				case operation.Output.(libraryReply).found:
					seen[call.op]++
				case call.op == "ack" && call.lease != 1:
					seen["stale"]++
				case call.op == "expiry" && overlapped(operation):
					seen["overlapped expiry"]++
				}
			}
		})
	}
}

func TestTheCheckerRejectsWrongLeases(t *testing.T) {
	l := openLibrary(t)
	places := map[string]int{}
	do := func(name string, call libraryCall) libraryReply {
		places[name] = len(l.history)
		return l.do(call)
	}
	first := do("first consume", libraryCall{op: "consume"})
	do("second consume", libraryCall{op: "consume"})
	l.tick()
	l.tick()
	again := do("consume after expiry", libraryCall{op: "consume"})
	do("stale ack", libraryCall{op: "ack", lease: first.lease, note: 7})
	do("ack", libraryCall{op: "ack", lease: again.lease, note: 8})
	do("second ack", libraryCall{op: "ack", lease: again.lease, note: 9})
	do("scan", libraryCall{op: "scan"})
	if !porcupine.CheckOperations(libraryModel, l.history) {
		t.Fatalf("the true history was rejected: %+v", l.history)
	}
	for name, wrong := range map[string]libraryReply{
		"second consume":       {id: 0, lease: 5}, // a row that is leased
		"consume after expiry": {id: 2, lease: again.lease},
		"stale ack":            {found: true},
		"ack":                  {found: false},
		"second ack":           {found: true},
		"scan":                 {notes: [books]int{7}},
	} {
		history := slices.Clone(l.history)
		history[places[name]].Output = wrong
		if porcupine.CheckOperations(libraryModel, history) {
			t.Errorf("a history was accepted whose %s gave %+v", name, wrong)
		}
	}
}
