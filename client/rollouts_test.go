package client_test

import (
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

const (
	texts = `{"capacity": 16, "ragged": {"tokens": {"capacity": 100, "max": 10}}, "fields": {
		"ids": {"dtype": "int32", "ragged": "tokens"}, "top": {"dtype": "float32", "shape": [2], "ragged": "tokens"}, "answer": {"dtype": "string"}}}`
	grouped = `{"capacity": 16, "fields": {"x": {"dtype": "int64"}, "reward": {"dtype": "float32", "late": true}},
		"groups": {"size": 2, "min": 1, "timeout": "20m", "max_open": 4},
		"consumers": {"score": {"needs": [], "lease": "1h"}, "train": {"by": "group"}}}`
)

func inGroups(x []int64, groups ...int64) []tensor.Tensor {
	return append(column(x...), client.Tensor("_group", groups, len(groups)))
}

func rewards(values ...float32) []tensor.Tensor {
	return []tensor.Tensor{client.Tensor("reward", values, len(values))}
}

func TestRaggedValuesAndStringsComeBackAsTheyWent(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	table := must(c.Define(ctx, client.Table, "t", texts))
	if table.Forms["top"].Axis != "tokens" || !table.Forms["answer"].IsString || table.Fields["answer"].DType != tensor.Uint8 || table.Ragged["tokens"].Max != 10 {
		t.Errorf("described %+v", table)
	}
	ids, top, answers := [][]int32{{1, 2}, nil, {3}}, [][]float32{{1, 2, 3, 4}, nil, {5, 6}}, []string{"", "né\x00", "NaN"}
	rows := func(top [][]float32) []tensor.Tensor {
		return slices.Concat(client.Ragged("ids", "tokens", ids), client.Ragged("top", "tokens", top, 2), client.Text("answer", answers))
	}
	must(c.Append(ctx, "t", rows(top)))
	refused(t, second(c.Append(ctx, "t", rows([][]float32{{1, 2}, {3, 4}, {5, 6}}))), client.Invalid, `axis "tokens"`)
	refused(t, second(c.Append(ctx, "t", rows([][]float32{{1, 2, 3, 4}, {0}, {5, 6}}))), client.Invalid, `"top"`)

	batch := must(c.Scan(ctx, "t"))
	got := []any{must(client.Rows[int32](batch, "ids", "tokens")), must(client.Rows[float32](batch, "top", "tokens")), must(client.Strings(batch, "answer"))}
	if want := []any{ids, top, answers}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	refused(t, second(client.Rows[int32](batch, "ids", "answer")), client.Invalid, "ids")
	refused(t, second(client.Rows[int64](batch, "ids", "tokens")), client.Invalid, "int32")
	refused(t, second(client.Strings(batch, "ids")), client.Invalid, "int32")
}

func TestAnAlterAddsLateRaggedAndStringFields(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	must(c.Define(ctx, client.Table, "t", texts))
	table := must(c.Alter(ctx, "t", client.Changes{Drop: []string{"top"}, Add: map[string]client.NewField{
		"ref": {Spec: tensor.Spec{DType: tensor.Float32}, Ragged: "tokens", Late: true}, "note": {IsString: true, Default: ""},
	}}))
	if ref := table.Forms["ref"]; len(table.Forms) != 4 || !ref.Late || ref.Axis != "tokens" || !table.Forms["note"].IsString || !table.Forms["answer"].IsString {
		t.Errorf("the fields are %+v", table.Forms)
	}
}

// Each reply is lost once, so every figure also shows that a repeat changes nothing.
func TestConsumersAndGroupsApplyEachCallOnce(t *testing.T) {
	var lost atomic.Int64
	ctx, c := t.Context(), connect(t, losingReplies(newHandler(""), &lost))
	must(c.Define(ctx, client.Table, "t", grouped))
	holds[int64](t, must(c.Open(ctx, "t", 3, 5)), "_group", 0, 1, 2)
	holds[int64](t, must(c.Append(ctx, "t", inGroups([]int64{10, 11, 12, 13, 14}, 0, 0, 0, 1, 2))), "_id", 0, 1, -1, 2, 3)
	holds(t, must(c.Seal(ctx, "t", []int64{1, 9})), "_found", true, false)
	holds(t, must(c.RemoveGroups(ctx, "t", []int64{2})), "_found", true)

	first := must(c.Consume(ctx, "t", "score", 2))
	holds(t, must(c.Renew(ctx, "t", "score", first)), "_found", true, true)
	holds(t, must(c.Release(ctx, "t", "score", first)), "_found", true, true)
	again := must(c.Consume(ctx, "t", "score", 3))
	holds(t, must(c.Ack(ctx, "t", "score", first, rewards(9, 9))), "_found", false, false)
	holds(t, must(c.Ack(ctx, "t", "score", again, rewards(1, 2, 3))), "_found", true, true, true)

	trained := must(c.Consume(ctx, "t", "train", 1))
	holds[float32](t, trained, "reward", 1, 2)
	holds[int64](t, trained, "_version", 5, 5)
	must(0, c.Expire(ctx, "t", 6))
	refused(t, second(c.Open(ctx, "t", 1, 5)), client.Aborted, "6")

	table := must(c.Describe(ctx, client.Table, "t"))
	score, groups := table.Consumers["score"], table.Groups
	if score.Finished != 3 || score.Lease.Duration != time.Hour || table.Consumers["train"].Finished != 1 || table.Dropped["stale"] != 1 || table.Dropped["removed"] != 1 ||
		groups.Dropped != 2 || groups.Timeout.Duration != 20*time.Minute || *groups.Below != 6 || lost.Load() < 14 {
		t.Errorf("after %d lost replies the table is %s", lost.Load(), table.JSON)
	}
}

func TestAnAckCarriesTheEpochOfItsBatch(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	must(c.Define(ctx, client.Table, "t", grouped))
	must(c.Append(ctx, "t", column(1, 2), client.Param("version", 0)))
	leased := must(c.Consume(ctx, "t", "score", 1))
	must(0, c.Delete(ctx, client.Table, "t"))
	must(c.Define(ctx, client.Table, "t", grouped))
	refused(t, second(c.Ack(ctx, "t", "score", leased, nil)), client.Conflict, "epoch")
}

func TestAConsumeOrAnOpenThatMayNotWaitIsSentOnce(t *testing.T) {
	var sent atomic.Int64
	ctx, handler := t.Context(), newHandler("")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/consume") || strings.HasSuffix(r.URL.Path, "/open") {
			sent.Add(1)
		}
		handler.ServeHTTP(w, r)
	}))
	defer server.Close()
	c := must(client.New(server.URL, client.Options{Retry: time.Second}))
	must(c.Define(ctx, client.Table, "t", grouped))
	must(c.Open(ctx, "t", 4, 0))
	refused(t, second(c.Open(ctx, "t", 1, 0)), client.NotReady, "max_open")
	refused(t, second(c.Consume(ctx, "t", "train", 1)), client.NotReady, "open")
	if sent.Load() != 3 {
		t.Errorf("%d requests were sent, want 3", sent.Load())
	}
}
