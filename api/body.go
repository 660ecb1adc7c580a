package api

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/klauspost/compress/gzip"

	"github.com/replayring/replayring/internal/fault"
)

// body is a request's bytes, decompressed. They are aligned, and valid until release.
type body struct {
	pool     *bufferPool
	buffer   *buffer
	bytes    []byte
	reserved int // for what is made from them
}

// reserve counts memory that the caller will make from the body as in flight, until release.
func (b *body) reserve(size int) error {
	err := b.pool.charge(size)
	if err == nil {
		b.reserved += size
	}
	return err
}

// held returns the bytes that count as in flight for the body.
func (b *body) held() int {
	if b.buffer == nil {
		return b.reserved
	}
	return len(b.buffer.data) + b.reserved
}

func (b *body) release() {
	b.pool.put(b.buffer)
	if b.reserved > 0 {
		b.pool.refund(b.reserved)
	}
	b.buffer, b.bytes, b.reserved = nil, nil, 0
}

// readBody reads to the end, because only then does net/http watch for the client to leave.
// Routes call it before their other checks: a client that is still sending would miss the refusal.
func (h *Handler) readBody(w http.ResponseWriter, r *http.Request) (*body, error) {
	b, limit := &body{pool: &h.buffers}, h.config.MaxBody
	if r.ContentLength == 0 {
		return b, nil
	}
	if r.ContentLength > int64(limit) {
		return nil, fault.TooLarge.Errorf("the body has %d bytes; the limit is %d (--max-body)", r.ContentLength, limit)
	}
	var err error
	encoding := cmp.Or(strings.ToLower(strings.Join(r.Header.Values("Content-Encoding"), ", ")), "identity")
	if encoding == "identity" && r.ContentLength > 0 {
		if err = b.resize(int(r.ContentLength)); err == nil {
			b.bytes = b.buffer.data
			_, err = io.ReadFull(r.Body, b.bytes)
		}
	} else {
		err = b.decompress(http.MaxBytesReader(w, r.Body, int64(limit)), encoding, limit)
	}
	if err == nil {
		return b, nil
	}
	b.release()
	if _, past := errors.AsType[*http.MaxBytesError](err); past {
		return nil, fault.TooLarge.Errorf("the body has more than %d bytes, as sent or once decompressed (--max-body)", limit)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fault.Malformed.Errorf("the body did not arrive whole within %v (--transfer-timeout)", h.config.TransferTimeout)
	}
	if fault.CodeOf(err) == fault.Internal {
		return nil, fault.Malformed.Errorf("cannot read the body (Content-Encoding: %s): %w", encoding, err)
	}
	return nil, err
}

func (b *body) decompress(sent io.Reader, encoding string, limit int) error {
	switch encoding {
	case "identity":
		return b.readAll(sent, limit)
	case "gzip", "x-gzip":
		reader, err := gzip.NewReader(sent)
		if err != nil {
			return err
		}
		return b.readAll(reader, limit)
	case "zstd":
		if err := b.readAll(sent, limit); err != nil {
			return err
		}
		return b.unzstd(limit)
	}
	return fault.Malformed.Errorf("got the Content-Encoding %q, want gzip, zstd or none", encoding)
}

// readAll reads a body of unknown length. It makes room for one byte past the limit, to see whether there is one.
func (b *body) readAll(r io.Reader, limit int) error {
	for {
		if b.buffer == nil || len(b.bytes) == len(b.buffer.data) {
			size := max(2*len(b.bytes), smallestBuffer)
			if size >= limit {
				size = limit + 1
			}
			if err := b.resize(size); err != nil {
				return err
			}
		}
		n, err := r.Read(b.buffer.data[len(b.bytes):])
		b.bytes = b.buffer.data[:len(b.bytes)+n]
		switch {
		case len(b.bytes) > limit:
			return &http.MaxBytesError{Limit: int64(limit)}
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}

func (b *body) resize(size int) error {
	larger, err := b.pool.get(size)
	if err != nil {
		return err
	}
	kept := copy(larger.data, b.bytes)
	b.pool.put(b.buffer)
	b.buffer, b.bytes = larger, larger.data[:kept]
	return nil
}
