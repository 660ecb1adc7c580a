package retry

import (
	"sync"
	"testing"

	"github.com/replayring/replayring/tensor"
)

func TestAWriterIsKnownWhileItsReplyIsCopied(t *testing.T) {
	c, key := New(8, 1<<30), Key{Writer: "w"}
	reply := []tensor.Tensor{{Name: "x", DType: tensor.Uint8, Shape: []int{1 << 20}, Data: make([]byte, 1<<20)}}
	c.Remember(key, AppliedRequest{Rows: NoRows}, reply, true)
	done := make(chan struct{})
	var asking sync.WaitGroup
	asking.Go(func() {
		for !c.Lacks(key, 0) {
			select {
			case <-done:
				return
			default:
			}
		}
		t.Error("the writer was missing, which passes for a rewind")
	})
	for seq := range int64(200) {
		c.Remember(key, AppliedRequest{Seq: seq + 1, Rows: NoRows}, reply, true)
	}
	close(done)
	asking.Wait()
}
