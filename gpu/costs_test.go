//go:build cuda

package gpu_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/replayring/replayring/gpu/internal/sim"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// These tests count what a request asks of the driver. Beside a busy trainer, each wait can cost a turn on the GPU.

const (
	prioritized = `, "sampler": {"kind": "prioritized"}`
	episodes    = `, "episodes": {}`
	frames      = `, "frames": {"fields": ["obs", "next_obs"], "stack": 4}`
)

type cost struct{ uploads, launches, downloads, waits int }

// measure returns the cost of work, and the bytes that it uploaded and downloaded.
func measure(work func()) (c cost, up, down int) {
	a := sim.Count()
	work()
	b := sim.Count()
	c = cost{b.Uploads - a.Uploads, b.Launches - a.Launches, b.Downloads - a.Downloads, b.Waits - a.Waits}
	return c, b.UploadedBytes - a.UploadedBytes, b.DownloadedBytes - a.DownloadedBytes
}

// station is a table on the simulated GPU that holds some episodes, with memory such as a client would share.
type station struct {
	*graphtest.Rig
	t      *testing.T
	gpu    device.Device
	actors *actors
}

func newStation(t *testing.T, keys string, journaled bool) *station {
	sim.Require(t)
	s := &station{t: t, gpu: open(t, 0, 0), actors: &actors{random: rand.New(rand.NewPCG(1, 2))}}
	if s.Rig = graphtest.On(t, s.gpu, graph.Limits{}); journaled {
		s.Restore()
	}
	s.Make("table/t", "{"+twinFields+keys+"}")
	s.Call("table/t/append", nil, s.actors.steps(200)...)()
	return s
}

func (s *station) slot(size int) device.Span {
	span, err := s.gpu.Reserve(size)
	must(s.t, err)
	s.t.Cleanup(func() { s.gpu.Free(span) })
	return span
}

// share returns a request whose fields are on the GPU.
func (s *station) share(rows []tensor.Tensor) (request graph.Request) {
	stream, err := s.gpu.Open()
	must(s.t, err)
	defer stream.Close()
	for _, t := range rows {
		if t.Name == "_stream" {
			request.Inputs = append(request.Inputs, t)
			continue
		}
		span := s.slot(len(t.Data))
		must(s.t, stream.Scatter([]device.Column{device.Whole(span, device.HostSpan(t.Data))}))
		request.Shared = append(request.Shared, graph.SharedInput{Name: t.Name, Array: device.Array{DType: t.DType, Shape: t.Shape, Span: span}})
	}
	return request
}

func (s *station) run(verb string, request graph.Request) error {
	program, err := s.Program(graph.Table, "t", verb)
	if err != nil {
		return err
	}
	result, err := program.Run(s.t.Context(), request)
	if err == nil {
		result.Release()
	}
	return err
}

// sampleCost returns the cost of a sample into memory such as a trainer would share, and the bytes that it uploaded.
func (s *station) sampleCost(query string, idsOnHost bool) (c cost, up int) {
	_, request, err := s.Prepare("table/t/sample?"+query, "")
	must(s.t, err)
	request.Into, request.IDsOnHost = s.slot(4<<20), idsOnHost
	c, up, _ = measure(func() { must(s.t, s.run("sample", request)) })
	return c, up
}

func TestABatchIsOneWaitAndUploadsOnlyWhatTheHostChose(t *testing.T) {
	const slot, id, weights, discount, end = 4, 8, 8, 4, 8 // bytes; a probability goes with each weight
	plain, walked, summed := cost{1, 1, 0, 1}, cost{1, 2, 0, 1}, cost{2, 2, 0, 1}
	for name, c := range map[string]struct {
		keys, query      string
		holes, idsOnHost bool
		want             cost
		perDraw          int // bytes uploaded, at most
	}{
		"uniform":          {want: plain},
		"newest":           {query: "&newest=50&totals=true", want: plain},
		"n-step":           {keys: episodes, query: "&n_step=3", want: walked},
		"longest n-step":   {keys: episodes, query: "&n_step=64", want: walked},
		"ids for the host": {keys: episodes, query: "&n_step=3", idsOnHost: true, want: walked, perDraw: id},

		// The host makes these draws.
		"prioritized":         {keys: prioritized, query: "&totals=true", want: plain, perDraw: slot + id + weights},
		"holes":               {holes: true, want: plain, perDraw: slot + id + weights},
		"windows":             {keys: episodes + `, "sequence": {"length": 5, "ends": "pad"}`, want: plain, perDraw: 5*(slot+id+1) + weights},
		"future":              {keys: episodes, query: "&future=action", want: plain, perDraw: 2*slot + id + weights},
		"steps":               {keys: episodes, query: "&steps=action:0:8&pad=edge", want: plain, perDraw: slot + 8*(slot+1) + id + weights},
		"frames":              {keys: frames, want: plain, perDraw: slot + id + weights},
		"prioritized, n-step": {keys: prioritized + episodes, query: "&n_step=3", want: summed, perDraw: (2+3)*slot + id + weights + discount + end},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStation(t, c.keys, true)
			if c.holes {
				s.Do("table/t/remove", `{"_id": 7}`)
			}
			const few, many = 256, 8192
			query := "&fields=reward,action,terminated" + c.query
			small, smallUp := s.sampleCost(fmt.Sprint("n=", few, query), c.idsOnHost)
			large, largeUp := s.sampleCost(fmt.Sprint("n=", many, query), c.idsOnHost)
			if small != c.want || large != c.want {
				t.Errorf("the costs are %+v and %+v, want %+v", small, large, c.want)
			}
			if largeUp-smallUp > c.perDraw*(many-few) || smallUp > 1024+c.perDraw*few {
				t.Errorf("%d draws uploaded %d bytes, and %d uploaded %d; want at most %d for each", few, smallUp, many, largeUp, c.perDraw)
			}
		})
	}
}

func TestExtentsShareTheLaunchAndUploadNothingForTheirSteps(t *testing.T) {
	const extents, longest = 50, 1000
	s := newStation(t, "", false)
	stream, err := s.gpu.Open()
	must(t, err)
	defer stream.Close()
	columns := []device.Column{{Ring: s.slot(64), Stride: 8, Width: 8, Slots: []int32{3, 1}, Batch: s.slot(16)}}
	shared := make([]device.Extent, extents)
	for range 3 {
		columns = append(columns, device.Column{Ring: s.slot(4 * extents * longest), Stride: 4, Width: 4, Extents: shared, Batch: s.slot(4 * extents * longest)})
	}
	for _, count := range []int32{1, longest} {
		for i := range shared {
			shared[i] = device.Extent{Slot: int32(i) * longest, Count: count}
		}
		for _, move := range []func([]device.Column) error{stream.Gather, stream.Scatter} {
			if got, up, _ := measure(func() { must(t, move(columns)) }); got != (cost{1, 1, 0, 0}) || up != 72*len(columns)+8+16*extents {
				t.Errorf("extents of %d steps cost %+v, with %d bytes up", count, got, up)
			}
		}
	}
}

// The host would need 4 bytes of working memory for each slot alone.
func TestAUniformBatchTakesNoHostMemoryForItsRows(t *testing.T) {
	s := newStation(t, "", false)
	s.Rig = graphtest.On(t, s.gpu, graph.Limits{WorkingBytes: 4 << 10})
	s.Make("table/t", "{"+twinFields+"}")
	s.Call("table/t/append", nil, s.actors.steps(2)...)()
	if got, _ := s.sampleCost("n=32768&fields=action", false); got.launches != 1 {
		t.Errorf("the cost is %+v", got)
	}
}

func TestAGPUDrawsAgainOnceTheRingHasPassedItsHoles(t *testing.T) {
	s := newStation(t, episodes, false)
	_, before := s.sampleCost("n=256&n_step=3", false)
	s.Do("table/t/remove", `{"_id": 7}`)
	_, among := s.sampleCost("n=256&n_step=3", false)
	s.Call("table/t/append", nil, s.actors.steps(108)...)()
	if _, after := s.sampleCost("n=256&n_step=3", false); among <= before || after != before {
		t.Errorf("a batch uploaded %d bytes, then %d with a hole, and %d after it", before, among, after)
	}
}

func TestAnAppendKeepsItsRowsOnTheGPU(t *testing.T) {
	const (
		rows     = 100
		rowBytes = 2*stack*frameBytes + 6 + 4 + 2
		flags    = (2 + 4) * rows       // and the rewards, which come with the same wait
		matches  = 4 * 2 * stack * rows // a word of bits for each frame
	)
	for name, c := range map[string]struct {
		keys                  string
		launches, waits, down int
	}{
		"plain":               {"", 1, 1, 0},
		"prioritized":         {prioritized, 1, 1, 0},
		"episodes":            {episodes, 2, 2, flags}, // the first launch makes each flag 0 or 1
		"frames":              {frames, 2, 2, matches}, // the first launch compares them
		"frames and episodes": {frames + episodes, 2, 2, flags + matches},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStation(t, c.keys, false)
			request := s.share(s.actors.steps(rows))
			got, up, down := measure(func() { must(t, s.run("append", request)) })
			if got.launches != c.launches || got.waits != c.waits || down != c.down || up > rows*rowBytes/8 {
				t.Errorf("the cost is %+v, with %d bytes up and %d down; want %+v", got, up, down, c)
			}
		})
	}
}

// An append with episodes or frames cannot be placed until its own flags or matches have come back.
func TestAppendsThatAreQueuedShareTheirLastWait(t *testing.T) {
	const appends = 8
	for keys, waits := range map[string]int{"": 1, prioritized: 1, episodes: appends + 1, frames: appends + 1} {
		s := newStation(t, keys, false)
		program, err := s.Program(graph.Table, "t", "append")
		must(t, err)
		var requests []graph.Request
		for range appends {
			requests = append(requests, s.share(s.actors.steps(10)))
		}
		got, _, _ := measure(func() {
			for _, request := range requests {
				result, err := program.Start(t.Context(), request)
				must(t, err)
				defer result.Release()
				defer func() { must(t, result.Wait()) }()
			}
		})
		if got.waits != waits {
			t.Errorf("%d appends to a table with %q made %d waits, want %d", appends, keys, got.waits, waits)
		}
	}
}

func TestFollowingEpisodesAddsNoLaunchAndNoWait(t *testing.T) {
	for name, c := range map[string]struct {
		shared int // how many of the fields are on the GPU; the reward is the fourth, and the flags follow
		want   cost
	}{
		"from the host":        {0, cost{1, 1, 0, 1}},
		"flags from the host":  {4, cost{1, 1, 1, 1}},
		"all rows from a slot": {6, cost{2, 2, 3, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStation(t, episodes, false)
			rows := s.actors.steps(1)
			copy(rows[3].Data, elem.Bytes([]float32{2.5}))
			rows[4].Data[0] = 1
			s.Call("table/t/append", nil, rows...)() // which ends the stream's episode, so that the next has one row
			request := s.share(rows[:c.shared])
			request.Inputs = rows[c.shared:]
			if got, _, _ := measure(func() { must(t, s.run("append", request)) }); got != c.want {
				t.Errorf("the cost is %+v, want %+v", got, c.want)
			}
			must(t, s.Inspect("t", func(table inspect.Table) error {
				if latest := table.Episodes().Latest; latest[len(latest)-1].LastID != 201 || *latest[len(latest)-1].Return != 2.5 {
					t.Errorf("the last episode is %+v, want row 201 with a return of 2.5", latest[len(latest)-1])
				}
				return nil
			}))
		})
	}
}

func TestAPlainAppendIsOneLaunch(t *testing.T) {
	s := newStation(t, "", false)
	rows := s.actors.steps(100)
	if got, _, _ := measure(s.Call("table/t/append", nil, rows...)); got != (cost{1, 1, 0, 1}) {
		t.Errorf("rows from the host cost %+v", got)
	}
	if got, _, _ := measure(newStation(t, frames, false).Call("table/t/append", nil, rows...)); got.launches != 2 || got.waits != 2 {
		t.Errorf("with frames they cost %+v", got)
	}
	request := s.share(rows[:4])
	request.Inputs = rows[4:] // the bools
	if got, _, _ := measure(func() { must(t, s.run("append", request)) }); got != (cost{1, 1, 0, 1}) {
		t.Errorf("rows from a slot cost %+v", got)
	}
}

func TestOnlyNewFramesComeDownForTheJournal(t *testing.T) {
	s := newStation(t, frames, true)
	rows := s.actors.steps(100)
	request := s.share(rows)
	if _, _, down := measure(func() { must(t, s.run("append", request)) }); down > 100*(2*frameBytes+4*2*stack+12) {
		t.Errorf("%d bytes came down for 100 rows, each with one new frame of %d", down, frameBytes)
	}
	if got, _, down := measure(s.Call("table/t/append", nil, rows...)); got.launches != 3 || got.waits != 2 || down != 100*4*2*stack {
		t.Errorf("rows from the host cost %+v with %d bytes down, want only their matches", got, down)
	}
}

func TestAConversionWaitsOnlyIfAValueMayNotFit(t *testing.T) {
	s := newStation(t, "", false)
	for dtype, waits := range map[tensor.DType]int{tensor.Int8: 1, tensor.Int64: 2, tensor.Float32: 2} {
		rows := s.actors.steps(100)
		rows[2] = tensor.Tensor{Name: "action", DType: dtype, Shape: []int{100, 3}, Data: elem.Make(300 * dtype.Size())}
		request := s.share(rows)
		if got, _, down := measure(func() { must(t, s.run("append", request)) }); got.launches != 2 || got.waits != waits || down != waits-1 {
			t.Errorf("%s costs %+v with %d bytes down, want 2 launches and %d waits", dtype, got, down, waits)
		}
	}
}

// No request can finish while the GPU is stalled, so all of them get to queue their work only if none waits under the lock.
func TestRequestsThatAreQueuedShareAWait(t *testing.T) {
	const clients = 16
	s := newStation(t, "", false)
	var requests []func() error
	for range clients / 2 {
		rows, draw := s.share(s.actors.steps(10)), graph.Request{Params: map[string]string{"n": "8"}, Into: s.slot(1 << 16)}
		requests = append(requests, func() error { return s.run("append", rows) }, func() error { return s.run("sample", draw) })
	}
	var group sync.WaitGroup
	got, _, _ := measure(func() {
		before := sim.Count()
		resume := sim.Stall()
		for _, request := range requests {
			group.Go(func() {
				if err := request(); err != nil {
					t.Error(err)
				}
			})
		}
		for info := s.Info("table/t"); fmt.Sprint(info["appended"], info["sampled"]) != "280 64" || sim.Count().Waits == before.Waits; info = s.Info("table/t") {
			runtime.Gosched()
		}
		resume()
		group.Wait()
	})
	if got.waits > 2 { // the one that began before the others had queued, and one for them all
		t.Errorf("%d requests made %d waits", clients, got.waits)
	}
}

// The rewards come down with the end flags, before the table is locked.
func TestAnAppendOfEpisodesWaitsWithNoLock(t *testing.T) {
	s := newStation(t, episodes, false)
	program, err := s.Program(graph.Table, "t", "append")
	must(t, err)
	request := s.share(s.actors.steps(10))
	var result *graph.Result
	got, _, _ := measure(func() { result, err = program.Start(t.Context(), request) })
	must(t, err)
	defer result.Release()
	if got.waits != 1 {
		t.Errorf("the append made %d waits up to its commit, want only the one before the lock", got.waits)
	}
}

// If the append waited with the queue locked, Info would block for as long as the GPU is stalled.
func TestARefusedAppendWaitsWithNoLock(t *testing.T) {
	s := newStation(t, `, "sampler": {"kind": "fifo"}`, false)
	rows := s.actors.steps(200)
	rows[2].DType, rows[2].Data = tensor.Int8, rows[2].Data[:3*200] // the conversion is the work to wait for
	tooMany, before := s.share(rows), sim.Count().Waits
	resume, refusal := sim.Stall(), make(chan error)
	go func() { refusal <- s.run("append", tooMany) }()
	for sim.Count().Waits == before {
		runtime.Gosched()
	}
	s.Info("table/t")
	resume()
	s.Refused(<-refusal, fault.NotReady, "room for 100 of 200")
}

// A sample's gather is still queued when an append overwrites every row.
func TestAStartedSampleKeepsTheRowsThatItDrew(t *testing.T) {
	s := newStation(t, "", false)
	program, request, err := s.Prepare("table/t/sample?n=50&seed=1", "")
	must(t, err)
	var want [][]byte
	s.Call("table/t/sample?n=50&seed=1", func(outputs []tensor.Tensor) {
		for _, out := range outputs {
			want = append(want, bytes.Clone(out.Data))
		}
	})()
	result, err := program.Start(t.Context(), request)
	must(t, err)
	defer result.Release()
	s.Call("table/t/append", nil, s.actors.steps(300)...)()
	must(t, result.Wait())
	if !slices.EqualFunc(result.Outputs, want, func(got tensor.Tensor, want []byte) bool { return bytes.Equal(got.Data, want) }) {
		t.Error("the batch holds rows that came after it")
	}
}
