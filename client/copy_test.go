package client_test

import (
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

func addField(name string) map[string]client.NewField {
	return map[string]client.NewField{name: {Spec: tensor.Spec{DType: tensor.Int64}, Default: int64(1<<62 + 1)}}
}

func TestCopyAndAlterChangeWhatTheyAreTold(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	original := must(c.Define(ctx, client.Table, "t", ring))
	must(c.Append(ctx, "t", column(5, 6, 7)))
	if fork := must(c.Copy(ctx, "t", "fork", client.Changes{})); !fork.Created || fork.Size != 3 || fork.Epoch == original.Epoch {
		t.Errorf("the copy is %s", fork.JSON)
	}
	must(c.Alter(ctx, "t", client.Changes{Add: addField("y")}))
	altered := must(c.Alter(ctx, "t", client.Changes{Keys: map[string]any{"capacity": 2, "rate_limit": nil}, Drop: []string{"x"}}))
	if altered.Created || altered.Altered != 2 || altered.Epoch != original.Epoch || len(altered.Fields) != 1 {
		t.Errorf("the altered table is %s", altered.JSON)
	}
	holds[int64](t, must(c.Append(ctx, "t", []tensor.Tensor{client.Tensor("y", []int64{4}, 1)})), "_id", 3)
	holds[int64](t, must(c.Get(ctx, "t", []int64{2, 3})), "y", 1<<62+1, 4)

	refused(t, second(c.Copy(ctx, "t", "fork", client.Changes{})), client.Conflict, "exists")
	refused(t, second(c.Alter(ctx, "t", client.Changes{Add: addField("y")})), client.Invalid, "a field already")
	refused(t, second(c.Alter(ctx, "t", client.Changes{Drop: []string{"x"}})), client.Invalid, "no field")
	refused(t, second(c.Alter(ctx, "t", client.Changes{Drop: []string{"y"}, Keys: map[string]any{"fields": nil}})), client.Invalid, "either")
}

func TestAnAlterNeverDropsAFieldThatAnotherHasJustAdded(t *testing.T) {
	ctx, handler := t.Context(), newHandler("")
	other := connect(t, handler)
	must(other.Define(ctx, client.Table, "t", ring))
	comeFirst := sync.OnceFunc(func() { must(other.Alter(ctx, "t", client.Changes{Add: addField("y")})) })
	c := connect(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/copy") {
			comeFirst()
		}
		handler.ServeHTTP(w, r)
	}))
	refused(t, second(c.Alter(ctx, "t", client.Changes{Add: addField("z")})), client.Conflict, "altered 1 times, not 0")
	if fields := must(c.Alter(ctx, "t", client.Changes{Add: addField("z")})).Fields; len(fields) != 3 {
		t.Errorf("the fields are %v, want x, y and z", fields)
	}
}
