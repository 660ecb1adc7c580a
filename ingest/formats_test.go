package ingest

import (
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// Data directories and Kafka groups hold these bytes from earlier releases, so they must not change.
func TestOffsetsAreStoredAsReleased(t *testing.T) {
	s, p := lonePartition(t)
	p.source.initialPartitions = 3
	from := func(offset int32, seq string) kmsg.Record {
		return kmsg.Record{
			OffsetDelta: offset, Key: []byte("k"), Headers: []kmsg.Header{{Key: "writer", Value: []byte("w")}, {Key: "seq", Value: []byte(seq)}},
			Value: []byte(`{"x": 1, "reward": 0, "terminated": false, "truncated": false, "_stream": 5}`),
		}
	}
	fetched := resultOf(roomy, sealed(kmsg.RecordBatch{
		FirstOffset: 10, FirstTimestamp: 1000, LastOffsetDelta: 2, NumRecords: 3, Records: packed(from(0, "6"), from(1, "8"), from(2, "7")),
	}))
	defer fetched.release()
	p.ingest(t.Context(), fetched.messages)

	marks := s.engine.Marks("")
	for _, c := range []struct{ got, want string }{
		{fmt.Sprint(len(marks)), "2"},
		{
			string(marks["source/actors/0"]),
			`{"next":13,"last":{"offset":12,"sum":952017924},"topic":"rows","epochs":["` + p.source.target.epochs[0] + `"],"original":3,"named":true}`,
		},
		{fmt.Sprintf("%x", marks["source/actors/0/3f019ce421e750"]), "08000000000000000b00000000000000"},
		{p.offsetToCommit(unknown).metadata(), "replayring/1:DAAAAAAAAAAEpL44AAAAAFDnIeScAT8ACAAAAAAAAAALAAAAAAAAAA=="},
		{fmt.Sprintf("%x", p.source.storedOffsets().encode()), "00000000000000000d00000000000000"},
	} {
		if c.got != c.want {
			t.Errorf("got %s, want %s", c.got, c.want)
		}
	}
}
