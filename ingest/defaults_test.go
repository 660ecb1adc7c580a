package ingest

import (
	"strings"
	"testing"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestRecordsMayLeaveOutAFieldWithADefault(t *testing.T) {
	// The second record grows a hundredfold as it is decoded, so it is decoded again in its turn.
	bulky := `[{"x": 1, "wide": [` + strings.Repeat("0,", 999) + `0]}, {"x": 2}` + strings.Repeat(`, {}`, 30) + `]`
	k := NewTopic(t, 1)
	k.Send(0, Row(0), Record("", bulky), Record("", `[{}, {"x": 3}]`), Row(4))
	s := newServer(t, `{"capacity": 64, "fields": {"x": {"dtype": "int64", "default": 9}, "wide": {"dtype": "int64", "shape": [1000], "default": 5}}}`)
	s.start(sourceOf(k)).awaitOffsets(4)
	want := []int64{0, 1, 2}
	for range 31 {
		want = append(want, 9)
	}
	s.wantRows(append(want, 3, 4)...)
}
