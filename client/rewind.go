package client

import (
	"context"
	"encoding/json"
	"net/http"
	"time"
)

// Position is a place in the partitions of a Kafka topic. The server refuses the zero value.
type Position struct {
	offset any
	time   string
}

// Earliest is each partition's oldest record.
func Earliest() Position { return Position{offset: "earliest"} }

// Latest is each partition's end, after its newest record.
func Latest() Position { return Position{offset: "latest"} }

// AtOffset is the same offset in each partition.
func AtOffset(offset int64) Position { return Position{offset: offset} }

// AtTime is each partition's first record that is not older than t, or else its end.
func AtTime(t time.Time) Position { return Position{time: t.Format(time.RFC3339Nano)} }

// Rewind has a Kafka source go on from a position in some partitions, or by default in all that the server reads.
// It returns the source's status. The records from there on are applied again, even if the table still has their rows.
//
// A second rewind would apply them once more, so the request is never repeated once it may have reached the server.
func (c *Client) Rewind(ctx context.Context, source string, to Position, partitions ...int32) (Description, error) {
	path, err := Source.path(source)
	if err != nil {
		return Description{}, err
	}
	body, _ := json.Marshal(struct { // numbers and strings always marshal
		Offset     any     `json:"offset,omitempty"`
		Time       string  `json:"time,omitempty"`
		Partitions []int32 `json:"partitions,omitempty"`
	}{to.offset, to.time, partitions})
	answer, err := c.send(ctx, request{
		method: http.MethodPost, path: path + "/rewind", mediaType: jsonType, body: body, wait: untimed, changes: true, once: true,
	})
	if err != nil {
		return Description{}, err
	}
	return c.parseDescription(answer.body)
}
