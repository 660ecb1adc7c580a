package offline

import (
	"encoding/binary"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const npyMagic = "\x93NUMPY"

// npyHeader is what comes before an array's bytes. On disk it is a Python dict.
type npyHeader struct {
	descr   string // byte order, kind and size, as in "<f4"
	fortran bool
	shape   []int
	length  int64 // of the header itself
}

var (
	npyDescr   = regexp.MustCompile(`'descr':\s*(?:'([^']+)'|(\[.*\]))`) // a list describes records
	npyFortran = regexp.MustCompile(`'fortran_order':\s*(True|False)`)
	npyShape   = regexp.MustCompile(`'shape':\s*\(([\d,\s]*)\)`)
)

// numpyDTypes has the dtypes by NumPy's kind and size. NumPy has no bfloat16.
var numpyDTypes = map[string]tensor.DType{
	"b1": tensor.Bool, "u1": tensor.Uint8, "i1": tensor.Int8, "u2": tensor.Uint16, "i2": tensor.Int16, "u4": tensor.Uint32, "i4": tensor.Int32,
	"u8": tensor.Uint64, "i8": tensor.Int64, "f2": tensor.Float16, "f4": tensor.Float32, "f8": tensor.Float64,
}

// numpyType is the inverse of numpyDTypes.
func numpyType(dtype tensor.DType) string { return dtype.String()[:1] + strconv.Itoa(dtype.Size()) }

func encodeNPYHeader(descr string, shape []int) []byte {
	var axes strings.Builder
	for _, length := range shape {
		fmt.Fprintf(&axes, "%d,", length)
	}
	text := fmt.Sprintf("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }", descr, &axes)
	const before, alignment = len(npyMagic) + 4, 64
	text += strings.Repeat(" ", -(before+len(text)+1)&(alignment-1)) + "\n"
	return append(binary.LittleEndian.AppendUint16([]byte(npyMagic+"\x01\x00"), uint16(len(text))), text...)
}

func readNPYHeader(r io.Reader) (h npyHeader, err error) {
	start := make([]byte, len(npyMagic)+2)
	if _, err := io.ReadFull(r, start); err != nil || !strings.HasPrefix(string(start), npyMagic) {
		return h, fault.Malformed.Errorf("it is not a NumPy array")
	}
	length, used := make([]byte, 4), 4
	if version := start[len(npyMagic)]; version == 1 {
		used = 2
	}
	if _, err := io.ReadFull(r, length[:used]); err != nil {
		return h, fault.Malformed.Errorf("its header: %w", err)
	}
	text := make([]byte, min(binary.LittleEndian.Uint32(length), maxHeaderBytes))
	if _, err := io.ReadFull(r, text); err != nil {
		return h, fault.Malformed.Errorf("its header: %w", err)
	}
	descr, fortran, shape := npyDescr.FindSubmatch(text), npyFortran.FindSubmatch(text), npyShape.FindSubmatch(text)
	if descr == nil || fortran == nil || shape == nil {
		return h, fault.Invalid.Errorf("its header is %.120q, want that of a plain array of numbers", text)
	}
	h = npyHeader{descr: string(descr[1]) + string(descr[2]), fortran: string(fortran[1]) == "True", length: int64(len(start) + used + len(text))}
	for word := range strings.FieldsSeq(strings.ReplaceAll(string(shape[1]), ",", " ")) {
		axis, err := strconv.Atoi(word)
		if err != nil {
			return h, fault.Malformed.Errorf("its shape: %w", err)
		}
		h.shape = append(h.shape, axis)
	}
	return h, nil
}

// swapped reads big-endian values as little-endian. Reads must be of whole values.
type swapped struct {
	source io.Reader
	size   int
}

func (s swapped) Read(p []byte) (int, error) {
	n, err := io.ReadFull(s.source, p)
	for value := range slices.Chunk(p[:n], s.size) {
		slices.Reverse(value)
	}
	return n, err
}

// transposed reads an array that is stored in Fortran's order as rows. Reads must be of whole rows.
type transposed struct {
	source io.ReaderAt
	column
	next int
}

func (t *transposed) Read(p []byte) (int, error) {
	width, size := t.width(), t.DType.Size()
	rows := min(len(p)/width, t.rows-t.next)
	if rows == 0 {
		return 0, io.EOF
	}
	values := make([]byte, rows*size)
	// In Fortran's order the first axis varies fastest, so one element of a row is stored for all the rows in turn.
	// Each pass reads one such element for these rows, and reverses its axes to find its place in a row-major row.
	for stored := range width / size {
		if _, err := t.source.ReadAt(values, (int64(stored)*int64(t.rows)+int64(t.next))*int64(size)); err != nil {
			return 0, err
		}
		place, rest := 0, stored
		for _, length := range t.Shape {
			place, rest = place*length+rest%length, rest/length
		}
		for row := range rows {
			copy(p[row*width+place*size:][:size], values[row*size:])
		}
	}
	t.next += rows
	return rows * width, nil
}
