package store

import (
	"errors"
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// history runs the workload with snapshots, syncs and new segments among its steps, one thing at a time.
type history struct {
	*rig
	disk   *fakeDisk
	server *server

	acked   int // steps that were acknowledged
	durable int // steps that were promised to survive power loss
	refused []error
}

func newHistory(r *rig) *history {
	return &history{rig: r, disk: newFakeDisk()}
}

// play runs until the workload ends or the log fails. watch sees each file operation first, and may fail it.
func (h *history) play(watch func(op, name string) error) {
	h.disk.intercept(func(op, name string) error {
		if op == "write" && name == snapshotName+tempSuffix && h.acked%8 != 7 && h.server.store.log.err() == nil {
			h.commit() // traffic between the chunks of a snapshot
		}
		return watch(op, name)
	})
	defer h.disk.intercept(nil)
	var err error
	if h.server, err = h.tryStart(h.t.Context(), h.disk); err != nil {
		h.refused = append(h.refused, err)
		h.server = h.start(h.disk)
	}
	log := h.server.store.log
	for h.acked < len(workload) && log.err() == nil {
		h.commit()
		switch h.acked {
		case 4, 9, 11, 13, 24, 26, 48:
			h.note(log.rotate())
		case 6, 25, 40:
			h.promise(log.flush)
		case 14, 49:
			h.promise(h.server.Sync)
		case 16, 32, 41:
			h.promise(h.server.snapshot)
		}
	}
	h.promise(h.server.stop)
}

func (h *history) note(err error) {
	if err != nil {
		h.refused = append(h.refused, err)
	}
}

// promise calls something that, if it succeeds, has made durable all that was acknowledged before.
func (h *history) promise(sync func() error) {
	acked := h.acked
	err := sync()
	if h.note(err); err == nil {
		h.durable = max(h.durable, acked)
	}
}

// commit tries the next step. A step that is refused must leave no trace, and stays next.
func (h *history) commit() {
	if h.acked == len(workload) {
		return
	}
	err := workload[h.acked](h.server.Engine)
	h.note(err)
	switch {
	case h.server.store.log.err() != nil:
		if err == nil {
			h.t.Errorf("step %d was acknowledged after the log had failed", h.acked)
		}
	case err == nil:
		h.acked++
		if h.options.SyncAlways {
			h.durable = h.acked
		}
	case !errors.Is(err, errInjected):
		panic(fmt.Sprintf("step %d: %v", h.acked, err))
	default:
		h.prefix("after a refusal", h.server.state(), h.acked, h.acked)
	}
}

// prefix returns how many commits state holds, and fails unless it is from least to most of them.
func (h *history) prefix(what, state string, least, most int) int {
	h.t.Helper()
	state, states := withoutEpochs(state), model()
	commits := slices.Index(states, state)
	if commits < least || commits > most {
		h.t.Fatalf("%s: the state is that of %d commits, want %d to %d:%s", what, commits, least, most, difference(state, states[least]))
	}
	return commits
}

func eachPolicy(t *testing.T, test func(*testing.T, *rig)) {
	for name, always := range map[string]bool{"interval": false, "always": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.options.SyncAlways = always
			test(t, r)
		})
	}
}

// crash is a disk as some crash left it, and the commits that it may hold.
type crash struct {
	what        string
	disk        *fakeDisk
	least, most int
}

// crashes plays a history, and returns what a crash before each of its file operations could have left.
func (h *history) crashes(random *rand.Rand, chances ...float64) (crashes []crash) {
	h.play(func(op, name string) error {
		if op == "close" || op == "list" {
			return nil // these change nothing, so the next operation covers them
		}
		when := fmt.Sprintf("before %s %q, after %d commits", op, name, h.acked)
		crashes = append(crashes, crash{"SIGKILL " + when, h.disk.killed(), h.acked, h.acked + 1})
		for _, chance := range chances {
			what := fmt.Sprintf("power loss keeping %v %s", chance, when)
			crashes = append(crashes, crash{what, h.disk.powerLoss(random, chance), h.durable, h.acked + 1})
		}
		return nil
	})
	if len(h.refused) > 0 || h.acked != len(workload) {
		h.t.Fatalf("%d of %d steps ran: %v", h.acked, len(workload), h.refused)
	}
	return crashes
}

// distinct merges crashes that left the same files. The one that is kept must meet the bounds of all.
func distinct(crashes []crash) (kept []crash) {
	seed, seen := maphash.MakeSeed(), map[uint64]int{}
	for _, c := range crashes {
		var key uint64
		for name, data := range c.disk.contents() {
			key += maphash.String(seed, name+string(data))
		}
		if i, found := seen[key]; found {
			kept[i].least, kept[i].most = max(kept[i].least, c.least), min(kept[i].most, c.most)
		} else {
			seen[key], kept = len(kept), append(kept, c)
		}
	}
	return kept
}

func TestACrashAtAnyMomentLeavesACommittedPrefix(t *testing.T) {
	eachPolicy(t, func(t *testing.T, r *rig) {
		h := newHistory(r)
		crashes := distinct(h.crashes(rand.New(rand.NewPCG(1, 1)), 0, 0.5, 0.95))
		var torn, lossy int
		for some := range slices.Chunk(crashes, thinning) {
			c := some[0]
			s, err := r.tryStart(t.Context(), c.disk)
			if err != nil {
				t.Fatalf("%s: %v", c.what, err)
			}
			if h.prefix(c.what, s.state(), c.least, c.most) < c.most-1 {
				lossy++
			}
			torn += strings.Count(s.log.String(), "torn tail")
			check(t, s.stop())
		}
		t.Logf("%d crashes, %d torn tails, %d lost acknowledged changes", len(crashes), torn, lossy)
		if len(crashes) < 400 || torn*thinning < 40 || !r.options.SyncAlways && lossy*thinning < 100 {
			t.Error("the test did too little")
		}
	})
}

func TestACrashOrAFaultDuringRecoveryLosesNothingMore(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(2, 2))
	h := newHistory(r)
	var cases, cuts int
	for i, first := range h.crashes(random, 0.9) {
		if i%(11*thinning) != 0 {
			continue
		}
		files := first.disk.killed()
		var later []*fakeDisk
		var ops int
		first.disk.intercept(func(op, _ string) error {
			if ops++; op == "sync" {
				later = append(later, first.disk.powerLoss(random, 0.5))
			}
			if op == "truncate" {
				cuts++
			}
			return nil
		})
		s := r.start(first.disk)
		first.disk.intercept(nil)
		want := s.state()
		later = append(later, first.disk.powerLoss(random, 0))
		check(t, s.stop())

		for range 3 {
			faulty := files.killed()
			faulty.intercept(failOnly(random.IntN(ops), nil))
			if s, err := r.tryStart(t.Context(), faulty); err == nil {
				_ = s.stop() // the fault hit a close that has nothing to report
			}
			faulty.intercept(nil)
			later = append(later, faulty)
		}
		for _, disk := range later {
			if got := r.restored(disk); got != want {
				t.Fatalf("%s, then in recovery:%s", first.what, difference(got, want))
			}
			cases++
		}
	}
	if cases*thinning < 200 || cuts*thinning < 5 {
		t.Errorf("only %d cases, and %d cuts", cases, cuts)
	}
}

// failOnly fails the operation of that index, and tells hit which it was.
func failOnly(index int, hit *string) func(op, name string) error {
	return func(op, name string) error {
		if index--; index != -1 {
			return nil
		}
		if hit != nil {
			*hit = op + " " + name
		}
		return errInjected
	}
}

func TestFailingAnyFileOperationLeavesACommittedPrefix(t *testing.T) {
	eachPolicy(t, func(t *testing.T, r *rig) {
		random, hits := rand.New(rand.NewPCG(3, 3)), map[string]int{}
		for index := 0; ; index += thinning {
			h := newHistory(r)
			var hit string
			if h.play(failOnly(index, &hit)); hit == "" {
				break
			}
			op, _, _ := strings.Cut(hit, " ")
			hits[op] += thinning
			h.survives(fmt.Sprintf("operation %d (%s) failed", index, hit), op, random)
		}
		t.Log(hits)
		if hits["write"] < 60 || hits["sync"] < 20 || thinning == 1 && min(hits["rename"], hits["remove"], hits["open"]) < 5 {
			t.Error("the test did too little")
		}
	})
}

// survives checks a history in which one operation failed.
func (h *history) survives(what, op string, random *rand.Rand) {
	if _, _, handles := h.disk.usage(); handles != 0 {
		h.t.Errorf("%s: %d files are still open", what, handles)
	}
	if len(h.refused) == 0 && op != "close" {
		h.t.Errorf("%s, and nobody was told", what)
	}
	// Restarting with no reboot must not take what a failed sync left in memory for saved.
	lost := h.disk.powerLoss(random, 0.5)
	s := h.start(h.disk)
	state, rebooted := s.state(), h.disk.powerLoss(random, 0)
	check(h.t, s.stop())
	h.prefix(what+", then a restart", state, h.acked, h.acked+1)
	h.prefix(what+", then power loss", h.restored(lost), h.durable, h.acked+1)
	sameState(h.t, h.restored(rebooted), state)
}
