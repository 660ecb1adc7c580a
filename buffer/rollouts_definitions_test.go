package buffer_test

import (
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestARolloutTableThatCannotWorkIsRefusedWithTheReason(t *testing.T) {
	const (
		pool, pairs, episodes = `"evict": "random"`, `"groups": {"size": 2}`, `"episodes": {"terminated": "done", "truncated": ""}`
		done                  = `"done": {"dtype": "bool"}, `
	)
	consumer := func(keys string) string { return `"consumers": {"c": {` + keys + `}}` }
	r := graphtest.New(t)
	for _, c := range [][]string{ // the fields, the other keys, and words of the refusal
		{raggedIDs, `"min_size": 1`, "ids", "tokens"},
		{plainX, shortAxis, "tokens", "no field"},
		{raggedIDs, `"ragged": {"tokens": {}}`, "tokens", "capacity"},
		{raggedIDs, `"ragged": {"tokens": {"capacity": 4, "max": 5}}`, "tokens", "max"},
		{raggedIDs, shortAxis + ", " + pool, "evict", "ragged"},
		{`"s": {"dtype": "string"}`, pool, "evict", "strings"},
		{`"s": {"dtype": "string", "shape": [2]}`, `"min_size": 1`, `"s"`, "shape"},
		{done + `"reward": {"dtype": "float32", "ragged": "tokens"}`, shortAxis + ", " + episodes, "reward", "ragged"},

		{plainX + `, "s": {"dtype": "string", "late": true}`, `"min_size": 1`, `"s"`, "late"},
		{plainX + `, "ref": {"dtype": "int32", "ragged": "tokens", "late": true}`, shortAxis, "ref", "tokens"},
		{plainX + `, "y": {"dtype": "int32", "late": true, "default": 1}`, `"min_size": 1`, `"y"`, "default"},
		{done + xAndReward, episodes, "reward", "late"},
		{plainX + `, "done": {"dtype": "bool", "late": true}`, episodes, "done", "late"},
		{plainX + `, "obs": {"dtype": "uint8", "shape": [2], "late": true}`, `"frames": {"fields": ["obs"], "stack": 2}`, "obs", "late"},

		{plainX, consumer("") + ", " + asQueue, "fifo", "consumers"},
		{plainX, consumer(`"needs": ["x"]`), "needs", "late"},
		{plainX, consumer(`"needs": ["y"]`), "needs", `"y"`},
		{plainX, consumer(`"passes": 0`), "passes"},
		{plainX, consumer(`"order": "best"`), "order", "best"},
		{plainX, consumer(`"order": "priority"`), "order", "prioritized"},
		{plainX, consumer(`"lease": "-1s"`), "lease"},
		{plainX, consumer(`"lease": "1s", "attempts": 0`), "attempts"},
		{plainX, consumer(`"attempts": 2`), "attempts", "lease"},
		{plainX, consumer(`"by": "group"`), "groups"},
		{plainX, consumer(`"stride": 2`), "stride", "sequence"},
		{done + plainX, consumer(`"stride": 3`) + ", " + episodes + `, "sequence": {"length": 2, "stride": 2, "ends": "pad"}`, "stride", "multiple"},

		{plainX, `"groups": {}`, "size"},
		{plainX, `"groups": {"size": 9}`, "size", "capacity"},
		{plainX, `"groups": {"size": 2, "min": 3}`, "min"},
		{plainX, `"groups": {"size": 2, "max_open": 0}`, "max_open"},
		{plainX, pairs + ", " + pool, "evict", "groups"},
		{plainX, pairs + ", " + asQueue, "fifo", "groups"},
		{plainX, pairs + ", " + windowsOfThree, "sequence", "groups"},
	} {
		r.Refused(r.TryMake("table/t", definition(8, c[0], c[1])), fault.Invalid, c[2:]...)
	}
}
