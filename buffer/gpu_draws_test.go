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
	"github.com/replayring/replayring/tensor"
)

// The tables go through the slow model's history, in which every Check also compares the GPU's links with the host's.
func TestAGPUDrawsTheBatchesThatTheHostWould(t *testing.T) {
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	for seed := uint64(0); seed < 1000 && gpu.Draws() < 400; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			tr := newTrial(t, gpu, rand.New(rand.NewPCG(seed, 1)))
			tr.create(tr.definition())
			for step := 0; step < 40 && tr.drawsOnGPU(); step++ { // until an alter makes it another kind of table
				tr.compareWithHost()
				tr.act()
				tr.Check(tr.Engine.Check())
			}
		})
	}
	if gpu.Draws() < 400 {
		t.Errorf("the GPU made only %d draws", gpu.Draws())
	}
}

func (tr *trial) drawsOnGPU() bool {
	return tr.kind == "uniform" && tr.frames == 0 && tr.length == 0 && !tr.isPool() && tr.definition()["device"] == nil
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

// A restart copies the links to the GPU in parts, of which this table has two. It has also wrapped round.
func TestALargeTablesLinksReachTheGPUAfterARestart(t *testing.T) {
	const capacity, appended = 270_000, 300_000
	onHost, streams, rewards := graphtest.On(t, host.New(0), graph.Limits{}), make([]int64, appended), make([]float32, appended)
	for i := range streams {
		streams[i], rewards[i] = int64(i%5), float32(i)
	}
	journal := onHost.Restore()
	onHost.Make("table/t", definition(capacity, `"reward": {"dtype": "float32"}, "next_x": {"dtype": "int64"}`, `"episodes": {"terminated": "", "truncated": ""}`))
	onHost.Call("table/t/append", nil, graphtest.Vector("reward", tensor.Float32, rewards),
		graphtest.Vector("next_x", tensor.Int64, streams), graphtest.Vector("_stream", tensor.Int64, streams))()
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	onGPU := graphtest.On(t, gpu, graph.Limits{})
	onGPU.Restore(journal.Sets...)
	const path = "table/t/sample?n=500&n_step=3&seed=1"
	if got, want := onGPU.Do(path, ""), onHost.Do(path, ""); gpu.Draws() != 1 || !reflect.DeepEqual(got, want) {
		t.Errorf("%d draws on the GPU gave the returns %s, want %s", gpu.Draws(), got["reward"], want["reward"])
	}
}
