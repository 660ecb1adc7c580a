package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// The tables go through the slow model's history, in which every Check also compares the GPU's links with the host's.
func TestAGPUDrawsTheBatchesThatTheHostWould(t *testing.T) {
	gpu, tables := devicetest.NewFaulty(devicetest.Device(t)), 0
	for seed := uint64(0); tables < 16; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			tr := &trial{t: t, device: gpu, random: rand.New(rand.NewPCG(seed, 1)), stacks: map[int][]float64{}, numbers: map[int]int{}, seen: map[string]int{}}
			if tr.define(); tr.kind != "uniform" || tr.frames > 0 || tr.length > 0 {
				return
			}
			tables++
			for range 40 {
				tr.act()
				tr.Check(tr.Engine.Check())
				tr.compareWithHost()
			}
		})
	}
	if gpu.Draws() < 400 {
		t.Errorf("the GPU made only %d draws", gpu.Draws())
	}
}

// compareWithHost draws from the table and from a copy in host memory. Now and then it does so in a graph that
// changes the rows first.
func (tr *trial) compareWithHost() {
	copyOn := func(dev device.Device) *graphtest.Rig {
		r := graphtest.On(tr.t, dev, graph.Limits{})
		r.Restore(tr.journal.Sets...)
		return r
	}
	if len(tr.rows) == 0 {
		return
	}
	onHost := copyOn(host.New(0))
	compare := func(onGPU *graphtest.Rig, path string) {
		if got, want := onGPU.Do(path, ""), onHost.Do(path, ""); !reflect.DeepEqual(got, want) {
			tr.t.Fatalf("%s gave\n%s\nand on the host\n%s", path, got, want)
		}
	}
	path := fmt.Sprintf("table/t/sample?n=12&seed=%d%s", tr.random.Int(), pick(tr.random, "", "", "&newest=5", "&totals=true", "&fields=x"))
	if tr.episodes && !tr.chance(4) {
		path += fmt.Sprint("&gamma=0.97&n_step=", pick(tr.random, 1, 3, 5, 6, device.MaxSteps, device.MaxSteps+1))
	}
	compare(tr.Rig, path)
	if tr.sampled += 12; !tr.episodes || !tr.chance(4) {
		return
	}
	_, rows := tr.newRows(tr.batchSize())
	change := pick(tr.random, `"op": "append", "in": {`+rows+`}`, fmt.Sprintf(`"op": "update", "in": {"_id": [%d], "reward": [77]}`, pick(tr.random, tr.rows...).id))
	onGPU := copyOn(tr.device)
	for _, r := range []*graphtest.Rig{onGPU, onHost} {
		r.Make("graph/g", `{"nodes": [{"id": "change", "table": "t", `+change+`}, {"id": "b", "op": "sample", "table": "t", "n": 40, "n_step": 3, "seed": 1}],
			"outputs": {"id": "b._id", "reward": "b.reward", "next": "b.next_obs", "discount": "b._discount", "weight": "b._weight"}}`)
	}
	compare(onGPU, "graph/g/run")
}

func TestAnAppendThatTheGPURefusesLeavesItsLinksAlone(t *testing.T) {
	for _, journaled := range []bool{false, true} {
		gpu := devicetest.NewFaulty(devicetest.Device(t))
		r := graphtest.On(t, gpu, graph.Limits{})
		if journaled {
			r.Restore()
		}
		r.Make("table/t", definition(2, stepFields, `"episodes": {}`))
		r.Do("table/t/append", step(0, 0, 1, "")+step(0, 1, 2, ""))
		for call := 1; ; call++ {
			gpu.FailAfter(call)
			_, err := r.Try(t.Context(), "table/t/append", step(0, 2, 4, "terminated"))
			if gpu.FailAfter(0); err == nil {
				break
			}
			r.Check(r.Engine.Check())
			expectDraws(t, r, "n_step=3&gamma=1", "reward", map[int]float64{0: 3, 1: 2})
		}
		expectDraws(t, r, "n_step=3&gamma=1", "reward", map[int]float64{1: 6, 2: 4})
		if gpu.Draws() < 2 {
			t.Errorf("the GPU made %d draws", gpu.Draws())
		}
	}
}

func TestOnlyTablesThatAGPUWalksKeepTheirLinksThere(t *testing.T) {
	const capacity = 1024
	onGPU, onHost := graphtest.On(t, devicetest.NewFaulty(host.New(0)), graph.Limits{}), graphtest.On(t, host.New(0), graph.Limits{})
	for i, c := range []struct {
		options []string
		extra   float64
	}{
		{[]string{`"episodes": {}`}, 4*capacity + capacity/8},
		{nil, 0},
		{[]string{`"episodes": {"reward": ""}`}, 0},
		{[]string{`"episodes": {}`, byPriority}, 0},
		{[]string{`"episodes": {}`, `"sequence": {"length": 2}`}, 0},
	} {
		path := fmt.Sprint("table/t", i)
		onGPU.Make(path, definition(capacity, stepFields, c.options...))
		onHost.Make(path, definition(capacity, stepFields, c.options...))
		if got := onGPU.Info(path).Numbers("bytes")[0] - onHost.Info(path).Numbers("bytes")[0]; got != c.extra {
			t.Errorf("%v takes %v bytes more on a GPU, want %v", c.options, got, c.extra)
		}
	}
}
