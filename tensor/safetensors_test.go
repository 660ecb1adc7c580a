package tensor_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/tensor"
)

// pack returns an aligned safetensors body with the header and data as given.
func pack(header, data string) []byte {
	body := binary.LittleEndian.AppendUint64(elem.Make(8 + len(header) + len(data))[:0], uint64(len(header)))
	return append(append(body, header...), data...)
}

func encode(tensors ...tensor.Tensor) []byte {
	body := bytes.Join(tensor.EncodeSafetensors(tensors), nil)
	return append(elem.Make(len(body))[:0], body...)
}

func TestSafetensorsPutsWideDTypesFirstAndPadsTheHeader(t *testing.T) {
	got := encode(
		tensor.Tensor{Name: "ok", DType: tensor.Bool, Data: []byte{1}},
		tensor.Tensor{Name: "x", DType: tensor.Int16, Shape: []int{1, 2}, Data: []byte{1, 2, 3, 4}},
	)
	want := pack(`{"x":{"dtype":"I16","shape":[1,2],"data_offsets":[0,4]},"ok":{"dtype":"BOOL","shape":[],"data_offsets":[4,5]}}  `,
		"\x01\x02\x03\x04\x01")
	if !bytes.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestSafetensorsReadsWhatOtherWritersMayWrite(t *testing.T) {
	header := `{"int16": {"data_offsets": [1, 5], "shape": [2], "dtype": "I16"}, "__metadata__": {"format": "pt"},
		"int8": {"dtype": "I8", "shape": [3, 0], "data_offsets": [1, 1]}, "bool": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}}`
	for padding := range 8 {
		tensors, err := byName.Safetensors(pack(header+strings.Repeat(" ", padding), "\x01\xff\xff\x00\x01"))
		if got, want := show(t, tensors...), `{"bool":true,"int8":[[],[],[]],"int16":[-1,256]}`; err != nil || got != want {
			t.Fatalf("got %s, %v; want %s", got, err, want)
		}
		if !elem.Aligned(tensors[2].Data, 2) {
			t.Errorf("padding %d: the data is not aligned", padding)
		}
	}
}

// The file is from safetensors.numpy.save_file, version 0.8.0.
func TestSafetensorsAgreesWithTheReferenceWriter(t *testing.T) {
	file, err := os.ReadFile("testdata/reference.safetensors")
	if err != nil {
		t.Fatal(err)
	}
	tensors, err := tensor.Decoder{}.Safetensors(file)
	const want = `{"uint64":[0,18446744073709551615],"int64":[-9223372036854775808,9223372036854775807],"float64":[[],[]],` +
		`"float32":[0.1,"NaN"],"uint32":[0,4294967295],"int32":[-2147483648,2147483647],"float16":-1.5,` +
		`"uint16":[0,65535],"int16":[-32768,32767],"int8":[-128,127],"uint8":[0,255],"bool":[[true],[false]]}`
	if got := show(t, tensors...); err != nil || got != want {
		t.Fatalf("got %s, %v; want %s", got, err, want)
	}
	// Written back, it lacks only the metadata, which changes the header's length and padding.
	strip := strings.NewReplacer(`"__metadata__":{"format":"np"},`, "", " ", "")
	if got, want := strip.Replace(string(encode(tensors...)[8:])), strip.Replace(string(file[8:])); got != want {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestSafetensorsSharesTheBody(t *testing.T) {
	body := encode(tensor.Tensor{Name: "int64", DType: tensor.Int64, Data: elem.Make(8)})
	tensors, err := byName.Safetensors(body)
	if err != nil || &tensors[0].Data[0] != &body[len(body)-8] {
		t.Errorf("the tensor is not a view of the body: %v", err)
	}
}

func TestARepeatedHeaderIsNotParsedAgainButItsDataIsChecked(t *testing.T) {
	const header = `{"bool":{"dtype":"BOOL","shape":[1,1,1,2],"data_offsets":[0,2]}}`
	body := pack(header, "\x00\x01")
	if allocations := testing.AllocsPerRun(10, func() {
		tensors, err := tensor.Decoder{}.Safetensors(body)
		if err != nil || tensors[0].Shape[3] != 2 {
			t.Fatalf("got %v, %v", tensors, err)
		}
		tensors[0].Shape[3] = 7
	}); allocations > 2 {
		t.Errorf("%v allocations, want only the tensors and their shapes", allocations)
	}
	_, err := byName.Safetensors(pack(header, "\x00\x02"))
	wantRefusal(t, err, fault.Invalid, "the byte 2")
	_, err = byName.Safetensors(pack(header, "\x00"))
	wantRefusal(t, err, fault.Malformed, "cut short")
	_, err = tensor.Decoder{Limits: tensor.Limits{Rank: 1}}.Safetensors(body)
	wantRefusal(t, err, fault.TooLarge, "axes")
}

func TestFloat64IsRoundedToFloat32OrRefused(t *testing.T) {
	send := func(values ...float64) ([]tensor.Tensor, error) {
		return byName.Safetensors(encode(tensor.Tensor{Name: "float32", DType: tensor.Float64, Shape: []int{len(values)}, Data: elem.Bytes(values)}))
	}
	tensors, err := send(0.1, math.NaN(), math.Inf(-1), 3.4028235e38, 2)
	if got, want := show(t, tensors...), `{"float32":[0.1,"NaN","-Infinity",3.4028235e+38,2.0]}`; err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
	_, err = send(0.1, 1e39)
	wantRefusal(t, err, fault.Invalid, `"float32"[1]`, "1e+39")
}

func TestDamagedSafetensorsIsRefused(t *testing.T) {
	one := func(dtype, shape, offsets string) string {
		return fmt.Sprintf(`{"uint8":{"dtype":%q,"shape":%s,"data_offsets":%s}}`, dtype, shape, offsets)
	}
	good := one("U8", "[2]", "[0,2]")
	also := func(member string) string { return strings.TrimSuffix(good, "}") + "," + member + "}" }
	for name, c := range map[string]struct {
		body []byte
		code fault.Code
		says string
	}{
		"no length":       {[]byte("abc"), fault.Malformed, "3 bytes"},
		"JSON":            {[]byte(`{"uint8": [1, 2]}`), fault.Malformed, "another format"},
		"cut in header":   {pack(good, "ab")[:20], fault.Malformed, "cut short"},
		"cut in data":     {pack(good, "a"), fault.Malformed, "cut short"},
		"extra data":      {pack(good, "abc"), fault.Malformed, "cover 2"},
		"no header":       {pack("", ""), fault.Malformed, "JSON object"},
		"header a list":   {pack("[]", ""), fault.Malformed, "JSON object"},
		"unclosed header": {pack(good[:len(good)-1], "ab"), fault.Malformed, "header"},
		"two headers":     {pack(good+"{}", "ab"), fault.Malformed, "goes on"},
		"repeated name":   {pack(also(good[1:len(good)-1]), "ab"), fault.Malformed, "duplicate"},
		"overlap":         {pack(also(`"int8":{"dtype":"I8","shape":[1],"data_offsets":[1,2]}`), "ab"), fault.Malformed, "overlaps"},
		"gap":             {pack(one("U8", "[1]", "[1,2]"), "ab"), fault.Malformed, "gaps"},
		"bad metadata":    {pack(also(`"__metadata__":{"a":1}`), "ab"), fault.Malformed, "__metadata__"},
		"null metadata":   {pack(also(`"__metadata__":{"a":null}`), "ab"), fault.Malformed, "__metadata__"},
		"wrong size":      {pack(one("U8", "[3]", "[0,2]"), "ab"), fault.Malformed, "want 3 bytes"},
		"backwards":       {pack(one("U8", "[2]", "[0,-2]"), "ab"), fault.Malformed, "data_offsets"},
		"one offset":      {pack(one("U8", "[2]", "[2]"), "ab"), fault.Malformed, "two data_offsets"},
		"no shape":        {pack(one("U8", "null", "[0,1]"), "a"), fault.Malformed, "a shape"},
		"null length":     {pack(one("U8", "[null]", "[0,0]"), ""), fault.Malformed, "want a value"},
		"null offset":     {pack(one("U8", "[2]", "[null,2]"), "ab"), fault.Malformed, "want a value"},
		"fraction":        {pack(one("U8", "[1.5]", "[0,2]"), "ab"), fault.Malformed, `"uint8"`},
		"negative length": {pack(one("U8", "[-1,-2]", "[0,2]"), "ab"), fault.Malformed, "impossible shape"},
		"size wraps":      {pack(one("U8", "[4294967296,4294967296]", "[0,0]"), ""), fault.Malformed, "impossible shape"},
		"foreign dtype":   {pack(one("F8_E4M3", "[2]", "[0,2]"), "ab"), fault.Invalid, "F8_E4M3"},
		"bool of 2":       {pack(one("BOOL", "[2]", "[0,2]"), "\x01\x02"), fault.Invalid, `"uint8"[1]`},
		"value too big":   {pack(one("I16", "[1,2]", "[0,4]"), "\x01\x00\x00\x01"), fault.Invalid, `"uint8"[0][1]: got int16 256`},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := byName.Safetensors(c.body)
			wantRefusal(t, err, c.code, c.says)
		})
	}
}

// decodeBoth reads the tensors back from each format.
func decodeBoth(t *testing.T, d tensor.Decoder, tensors ...tensor.Tensor) []error {
	_, fromJSON := d.JSON([]byte(show(t, tensors...)))
	_, fromSafetensors := d.Safetensors(encode(tensors...))
	return []error{fromJSON, fromSafetensors}
}

func TestAnUnknownNameGetsTheReadersOwnError(t *testing.T) {
	for _, err := range decodeBoth(t, byName, tensor.Tensor{Name: "bonus", DType: tensor.Int8, Data: []byte{1}}) {
		if !errors.Is(err, errNoSuchField) {
			t.Errorf("got %v, want DTypeOf's error", err)
		}
	}
}

func TestLimitsRefuseOnlyWhatIsPastThem(t *testing.T) {
	ones := func(count, rank int) (tensors []tensor.Tensor) {
		shape := make([]int, rank)
		for i := range shape {
			shape[i] = 1
		}
		for i := range count {
			tensors = append(tensors, tensor.Tensor{Name: fmt.Sprint(i, ".int64"), DType: tensor.Int8, Shape: shape, Data: []byte{1}})
		}
		return tensors
	}
	for name, c := range map[string]struct {
		limits     tensor.Limits
		maxBytes   int
		fits, past []tensor.Tensor
	}{
		"default rank":    {fits: ones(1, 10), past: ones(1, 11)},
		"raised rank":     {limits: tensor.Limits{Rank: 9}, fits: ones(1, 11), past: ones(1, 12)},
		"default tensors": {fits: ones(272, 0), past: ones(273, 0)},
		"widened bytes":   {maxBytes: 16, fits: ones(2, 0), past: ones(3, 0)},
		"depth or header": {limits: tensor.Limits{Depth: 3, HeaderBytes: 64}, fits: ones(1, 2), past: ones(2, 3)},
	} {
		t.Run(name, func(t *testing.T) {
			d := tensor.Decoder{DTypeOf: byName.DTypeOf, Limits: c.limits, MaxBytes: c.maxBytes}
			if err := errors.Join(decodeBoth(t, d, c.fits...)...); err != nil {
				t.Error(err)
			}
			for _, err := range decodeBoth(t, d, c.past...) {
				wantRefusal(t, err, fault.TooLarge)
			}
		})
	}
}

func TestAHeaderWrittenAheadOfItsDataReadsBack(t *testing.T) {
	const rows = 1 << 33 // more than the test could allocate
	header, offsets := tensor.EncodeSafetensorsHeader([]tensor.Tensor{
		{Name: "flag", DType: tensor.Bool, Shape: []int{rows}},
		{Name: "x", DType: tensor.Float32, Shape: []int{rows, 2}},
	}, map[string]string{"note": `{"quoted"}`})
	if offsets["x"] != 0 || offsets["flag"] != 8*rows || len(header)%8 != 0 || binary.LittleEndian.Uint64(header) != uint64(len(header)-8) {
		t.Errorf("got the offsets %v and the header %q", offsets, header)
	}
	tensors, metadata, err := tensor.Decoder{}.SafetensorsHeader(header[8:])
	const want = `[{x float32 [8589934592 2] []} {flag bool [8589934592] []}] map[note:{"quoted"}] <nil>`
	if got := fmt.Sprint(tensors, metadata, err); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOtherFormatsAreMalformedAndTakeNoMemoryThatTheyClaim(t *testing.T) {
	for name, body := range map[string]string{
		"Schema Registry with JSON": "\x00\x00\x00\x00\x07" + `{"int8": 1}`,
		"Schema Registry with Avro": "\x00\x00\x00\x00\x07\x02\x00\x00\x80\x3f",
		// The id 256 and three zeros read as a header of 16 MiB, and so many bytes do follow.
		"Schema Registry, large": "\x00\x00\x00\x01\x00" + strings.Repeat("\x00", 17<<20),
		"msgpack":                "\x81\xa4int8\x93\x01\x02\x03",
		"msgpack, a huge array":  "\xdd\xff\xff\xff\xff\x00\x00\x00\x00",
		"npz":                    "PK\x03\x04\x2d\x00\x00\x00\x00\x00\x00\x00\x21\x00\xff\xff\xff\xffint8.npy",
		"npy":                    "\x93NUMPY\x01\x00v\x00{'descr': '<f4', 'shape': (1000000000,)}",
	} {
		t.Run(name, func(t *testing.T) {
			body := []byte(body)
			for _, decode := range []func([]byte) ([]tensor.Tensor, error){byName.JSON, byName.Safetensors} {
				var err error
				fuzztest.Within(t, 1<<20+2*len(body), func() { _, err = decode(body) })
				wantRefusal(t, err, fault.Malformed)
			}
		})
	}
}
