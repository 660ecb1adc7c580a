package broker

import (
	"bytes"
	"errors"
	"io"
	"slices"

	"github.com/klauspost/compress/snappy/xerial"
	"github.com/klauspost/compress/zstd"
	"github.com/segmentio/kafka-go/compress"

	"github.com/replayring/replayring/internal/fault"
)

const (
	snappyRatio = 22      // the most that snappy can expand: its densest element is 3 bytes for 64
	zstdWindow  = 8 << 20 // always allowed, since levels up to 19 ask for it however small the batch
)

// decompressor decompresses batches, reusing its memory. It does not use kafka-go's readers of snappy and zstd,
// which allocate whatever size the data claims.
type decompressor struct {
	plain bytes.Buffer
	zstd  *zstd.Decoder
}

// decompress returns the plain bytes, which are valid until the next call. It fails if there are more than limit.
func (d *decompressor) decompress(codec compress.Compression, packed []byte, limit int) (plain []byte, err error) {
	d.plain.Reset()
	switch codec {
	case compress.None:
		return packed, nil
	case compress.Snappy:
		size := min(snappyRatio*len(packed), limit)
		d.plain.Grow(size)
		plain, err = xerial.DecodeCapped(d.plain.AvailableBuffer()[:0:size], packed)
	case compress.Zstd:
		plain, err = d.decompressZstd(packed, limit)
	case compress.Gzip, compress.Lz4:
		reader := codec.Codec().NewReader(bytes.NewReader(packed))
		defer reader.Close()
		plain, err = d.read(reader, limit)
	default:
		err = errors.New("want gzip, snappy, lz4 or zstd")
	}
	switch {
	case len(plain) > limit || slices.Contains([]error{xerial.ErrDstTooSmall, zstd.ErrWindowSizeExceeded, zstd.ErrDecoderSizeExceeded}, err):
		return nil, fault.TooLarge.Errorf("the batch needs more than %d bytes to decompress; send smaller batches, or raise --max-body", limit)
	case err != nil:
		return nil, fault.Malformed.Errorf("the batch cannot be decompressed (codec %d): %w", codec, err)
	}
	return plain, nil
}

func (d *decompressor) decompressZstd(packed []byte, limit int) ([]byte, error) {
	if d.zstd == nil {
		d.zstd, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1)) // so it has no goroutine to close
	}
	if err := d.zstd.ResetWithOptions(bytes.NewReader(packed), zstd.WithDecoderMaxWindow(uint64(max(limit, zstdWindow)))); err != nil {
		return nil, err
	}
	return d.read(d.zstd, limit)
}

// read stops one byte past the limit, so that the caller can tell when the data exceeds it.
func (d *decompressor) read(r io.Reader, limit int) ([]byte, error) {
	_, err := d.plain.ReadFrom(io.LimitReader(r, int64(limit)+1))
	return d.plain.Bytes(), err
}
