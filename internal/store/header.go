package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/replayring/replayring/internal/fault"
)

const (
	formatVersion    = 2 // which only adds to version 1
	headerSize       = 64
	recordHeaderSize = 24

	segmentMagic    = "RRINGLOG"
	snapshotMagic   = "RRINGSNP"
	markerMagic     = "RRINGSYN"
	stagedMagic     = "RRINGSTG"
	checkpointMagic = "RRINGCKP"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// header starts every file. A position counts the bytes of all records ever logged in the directory.
type header struct {
	dirID   int64 // random; tells one directory's files from another's
	segment int64 // segment or staged file: its own number; snapshot: the first to replay; marker: the newest
	synced  int64 // the position up to which the marker knows the log is on disk, or the snapshot needs it
	start   int64 // snapshot: the position at which its first segment starts
	size    int64 // snapshot: the bytes in its file
}

func (h *header) fields() []*int64 {
	return []*int64{&h.dirID, &h.segment, &h.synced, &h.start, &h.size}
}

func (h header) encode(magic string) []byte {
	data := make([]byte, headerSize)
	copy(data, magic)
	binary.LittleEndian.PutUint32(data[8:], formatVersion)
	for i, field := range h.fields() {
		binary.LittleEndian.PutUint64(data[16+8*i:], uint64(*field))
	}
	binary.LittleEndian.PutUint32(data[60:], checksum(data[:60]))
	return data
}

// corruption is the error for bytes that were read and are wrong, as opposed to a failure to read them.
// It is a torn tail or damage, depending on where it lies: see checkLogEnd.
type corruption string

func (c corruption) Error() string { return string(c) }

func corruptf(format string, args ...any) error { return corruption(fmt.Sprintf(format, args...)) }

func isCorrupt(err error) bool { return errors.As(err, new(corruption)) }

func readHeader(f file, offset int64, magic string) (header, error) {
	var h header
	data := make([]byte, headerSize)
	if n, err := f.ReadAt(data, offset); errors.Is(err, io.EOF) && n < headerSize {
		return h, corruptf("the header has %d of its %d bytes", n, headerSize)
	} else if n < headerSize {
		return h, err
	}
	return parseHeader(data, magic)
}

func parseHeader(data []byte, magic string) (h header, err error) {
	version := binary.LittleEndian.Uint32(data[8:])
	switch {
	case string(data[:8]) != magic:
		return h, corruptf("the header starts with %q, want %q", data[:8], magic)
	case binary.LittleEndian.Uint32(data[60:]) != checksum(data[:60]):
		return h, corruptf("the header, of format version %d, fails its checksum", version)
	case version < 1 || version > formatVersion:
		return h, fault.Conflict.Errorf("the format version is %d, and this release reads up to version %d; "+
			"start the release that wrote the directory, or a later one", version, formatVersion)
	}
	for i, field := range h.fields() {
		*field = int64(binary.LittleEndian.Uint64(data[16+8*i:]))
	}
	return h, nil
}
