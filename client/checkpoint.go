package client

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// A checkpoint ends with a record that gives its length. One that failed ends with a problem and its length.
const (
	endMagic, failureMagic = "RRINGEND", "RRINGERR"
	endBytes               = 32
	uncountedBytes         = 96
	problemBytes           = 64 << 10
	pieceBytes             = 1 << 20
)

// Selection names what a checkpoint is to hold.
type Selection struct {
	Tables    []string `json:"tables,omitempty"`
	Variables []string `json:"variables,omitempty"`
}

// Checkpoint writes tables and variables as they are at one commit, with the graphs that use only them, and returns the size.
// A nil selection is everything. Traffic goes on meanwhile. After an error, what was written is of no use.
func (c *Client) Checkpoint(ctx context.Context, to io.Writer, selection *Selection) (size int64, err error) {
	d := &download{to: to}
	r := request{method: http.MethodPost, path: "/v1/checkpoint", mediaType: jsonType, wait: untimed, download: d}
	if selection != nil {
		r.body, _ = json.Marshal(selection) // strings always marshal
	}
	_, err = c.send(ctx, r)
	return d.size, err
}

// download is the body of a reply that goes to a writer. The request is not repeated once that has had a byte.
type download struct {
	to   io.Writer
	size int64
}

func (d *download) hasBegun() bool { return d != nil && d.size > 0 }

func (d *download) receive(c *Client, from io.Reader) error {
	var tail []byte
	for piece := make([]byte, pieceBytes); ; {
		n, readErr := from.Read(piece)
		d.size += int64(n)
		if _, err := d.to.Write(piece[:n]); err != nil {
			return fmt.Errorf("writing the checkpoint: %w", err)
		}
		tail = append(tail[max(0, len(tail)-problemBytes):], piece[max(0, n-problemBytes):n]...)
		if readErr != nil {
			return d.checkEnd(c, tail, readErr)
		}
	}
}

func (d *download) checkEnd(c *Client, tail []byte, readErr error) error {
	numberAt := func(fromEnd int) uint64 { return binary.LittleEndian.Uint64(tail[len(tail)-fromEnd:]) }
	switch {
	case len(tail) < endBytes:
	case bytes.HasSuffix(tail, []byte(endMagic)) && numberAt(endBytes) == uint64(d.size-uncountedBytes):
		return nil
	case bytes.HasSuffix(tail, []byte(failureMagic)) && numberAt(16) <= uint64(len(tail)-16):
		return c.refusal(&reply{status: http.StatusOK, body: tail[len(tail)-16-int(numberAt(16)) : len(tail)-16]})
	}
	return Unavailable.errorf("the checkpoint from %s broke off after %d bytes: %w", c.address, d.size, readErr)
}

// RestoreOptions are the optional settings of Restore.
type RestoreOptions struct {
	// Replace lets the checkpoint's things take the place of those with their names. Otherwise that is a Conflict.
	Replace bool
	// Check only finds out whether the restore would succeed, and changes nothing.
	Check bool
}

// Restored is the names of what a checkpoint held.
type Restored struct {
	Tables    []string `json:"tables"`
	Variables []string `json:"variables"`
	Graphs    []string `json:"graphs"`
}

// Restore puts back all that a checkpoint of some size holds, under new epochs, or else changes nothing.
// Without Replace it is never repeated once it may have reached the server, since it would conflict with what it had made.
func (c *Client) Restore(ctx context.Context, from io.ReaderAt, size int64, options RestoreOptions) (restored Restored, err error) {
	answer, err := c.send(ctx, request{
		method: http.MethodPost, path: fmt.Sprintf("/v1/restore?replace=%t&check=%t", options.Replace, options.Check),
		mediaType: "application/octet-stream", upload: io.NewSectionReader(from, 0, size),
		wait: untimed, changes: !options.Check, once: !options.Replace,
	})
	if err != nil {
		return restored, err
	}
	if err := json.Unmarshal(answer.body, &restored); err != nil {
		return restored, c.unreadable(err)
	}
	return restored, nil
}
