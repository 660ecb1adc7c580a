package buffer_test

import (
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// withLittleMemory returns a table of 8,192 rows, on an engine whose runs have too little working memory to change them all.
func withLittleMemory(t *testing.T, options string) (*graphtest.Rig, *graphtest.Clock) {
	config, clock := graphtest.Config(t, devicetest.Device(t)), &graphtest.Clock{}
	config.Limits.WorkingBytes, config.Clock = 1<<20, clock
	r := graphtest.Of(t, config)
	r.Make("table/t", definition(8192, raggedIDs, `"ragged": {"tokens": {"capacity": 8192}}`, options))
	for range 16 {
		r.Do("table/t/append", `{"ids": [`+strings.Repeat("[0], ", 511)+`[0]]}`)
	}
	return r, clock
}

func TestLeasesExpireWhateverTheLimitOnWorkingMemory(t *testing.T) {
	r, clock := withLittleMemory(t, `"groups": {"size": 16}, "consumers": {"c": {"by": "group", "lease": "1s", "attempts": 1}, "other": {"lease": "1h"}}`)
	for range 16 {
		r.Do("table/t/consume?consumer=c&n=32", "")
	}
	clock.Advance(2 * time.Second)
	r.Match(r.Info("table/t"), `{"size": 0}`)
}

func TestABudgetBoundsAConsumesMemoryToo(t *testing.T) {
	r, _ := withLittleMemory(t, `"consumers": {"c": {"lease": "1h"}}`)
	r.Expect("table/t/consume?consumer=c&n=8192&budget=tokens:2", "", `{"_id": [0, 1]}`)
}

func TestASampleOfNoRowsHasNoStepsOfItsUpdate(t *testing.T) {
	r := tableOf(t, 8, raggedIDs, shortAxis, `"sampler": {"kind": "prioritized"}`)
	r.Do("table/t/append", `{"ids": [[11, 12, 13]]}`)
	r.Expect("table/t/sample?n=0", `{"_id": [0], "_priority": [2]}`, `{"ids": []}`)
}

func TestABatchFillsAGroupBeforeItsLaterRowsOverwriteIt(t *testing.T) {
	r := tableOf(t, 4, plainX, `"groups": {"size": 2}`)
	r.Do("table/t/open?n=2", "")
	r.Do("table/t/append", `{"x": [0], "_group": [0]}`)
	r.Do("table/t/append", `{"x": [1, 2]}`)
	r.Expect("table/t/append", `{"x": [3, 4], "_group": [0, 1]}`, `{"_id": [3, 4]}`)
}

func TestAHeldRowOfAnOpenGroupGoesAsSoonAsItFits(t *testing.T) {
	r := tableOf(t, 6, plainX, `"groups": {"size": 2}`, trainByGroup)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	r.Do("table/t/open?n=2", "")
	r.Do("table/t/append", `{"x": [4, 5], "_group": [2, 3]}`)
	r.Start("t", "table/t/append?"+waits, `{"x": [6, 7, 8, 9]}`)
	behind := r.Start("t", "table/t/append?"+waits, `{"x": [10], "_group": [2]}`)
	r.Do("table/t/consume?consumer=train&n=1", "")
	behind.Expect(`{"_id": [6]}`)
}
