package tensor_test

import (
	"errors"
	"io"
	"math"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

var errNoSuchField = fault.Invalid.Errorf("no such field")

// byName decodes each tensor to the dtype that ends its name, as in "obs.uint8".
var byName = tensor.Decoder{DTypeOf: func(name string) (dtype tensor.DType, err error) {
	if dtype.UnmarshalText([]byte(name[strings.LastIndexByte(name, '.')+1:])) != nil {
		return 0, errNoSuchField
	}
	return dtype, nil
}}

func show(t testing.TB, tensors ...tensor.Tensor) string {
	t.Helper()
	var b strings.Builder
	if err := tensor.WriteJSON(&b, tensors); err != nil {
		t.Fatal(err)
	}
	return strings.TrimSuffix(b.String(), "\n")
}

func wantRefusal(t *testing.T, err error, code fault.Code, words ...string) {
	t.Helper()
	if !errors.Is(err, code) {
		t.Fatalf("got the error %v, want the code %s", err, code)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("the error %q does not say %q", err, word)
		}
	}
}

func TestEveryFormOfJSONGivesTheSameTensors(t *testing.T) {
	const want = `{"obs.uint8":[[0,255],[3,4]],"float32":[1.0,2.5],"bool":[false,true]}`
	first := `{"obs": {"uint8": [0, 255]}, "float32": 1, "bool": false}`
	second := `{"bool": 1, "float32": 25E-1, "obs.uint8": [3.0, 4]}`
	forms := map[string]string{
		"columns":        want,
		"nested columns": `{"obs": {"uint8": [[0, 255], [3, 4]]}, "flo\u0061t32": [true, 2.5], "bool": [0, 1]}`,
		"array of rows":  "[" + first + ",\n\t" + second + "]",
		"row to a line":  first + "\n" + second,
		"CRLF and gaps":  "\r\n" + first + "\r\n\r\n" + second + "\r\n",
		"UTF-8 mark":     "\ufeff" + want,
	}
	for name, order := range map[string]unicode.Endianness{"UTF-16LE": unicode.LittleEndian, "UTF-16BE": unicode.BigEndian} {
		forms[name], _ = unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(want)
	}
	for name, body := range forms {
		tensors, err := byName.JSON([]byte(body))
		if got := show(t, tensors...); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, want)
		}
	}
}

func TestJSONShapesAreAsWrittenUnlessRowsAreStacked(t *testing.T) {
	for body, want := range map[string][]int{
		`{"int8": 1}`:          {},
		`{"int8": [1]}` + "\n": {1},
		`[{"int8": 1}]`:        {1},
		`{"int8": []}`:         {0},
		`{"int8": [[], []]}`:   {2, 0},
		`[{"int8": []}]`:       {1, 0},
		`{"int8":[1,2]} {"int8":[3,4]} {"int8":[5,6]}`: {3, 2},
	} {
		tensors, err := byName.JSON([]byte(body))
		if err != nil || len(tensors) != 1 || !equalShapes(tensors[0].Shape, want) {
			t.Errorf("%s: got %v, %v; want the shape %v", body, tensors, err, want)
		}
	}
}

func TestAnEmptyBodyHoldsNoTensors(t *testing.T) {
	for _, body := range []string{"", " \r\n", "\ufeff", "{}", "[]"} {
		tensors, err := byName.JSON([]byte(body))
		if err != nil || len(tensors) != 0 {
			t.Errorf("%q: got %#v, %v", body, tensors, err)
		}
	}
}

func TestNumbersKeepTheirValue(t *testing.T) {
	for _, c := range []struct {
		dtype      tensor.DType
		text, want string // an empty want is a refusal
	}{
		{tensor.Int64, "9007199254740993", "9007199254740993"},
		{tensor.Int64, "9007199254740993.000", "9007199254740993"},
		{tensor.Int64, "9.223372036854775807e18", "9223372036854775807"},
		{tensor.Int64, "-9223372036854775808", "-9223372036854775808"},
		{tensor.Int64, "9223372036854775808", ""},
		{tensor.Int64, "-9223372036854775809", ""},
		{tensor.Uint64, "18446744073709551615", "18446744073709551615"},
		{tensor.Uint64, "18446744073709551616", ""},
		{tensor.Uint64, "1e20", ""},
		{tensor.Int32, "1e3", "1000"},
		{tensor.Int32, "0.0012E+4", "12"},
		{tensor.Int32, "1200e-2", "12"},
		{tensor.Int32, "0e999999999999999999999", "0"},
		{tensor.Int32, "1e999999999999999999999", ""},
		{tensor.Int32, "1e-999999999999999999999", ""},
		{tensor.Int32, "0.5", ""},
		{tensor.Int32, "1.0000000000000000000001", ""},
		{tensor.Int32, `"NaN"`, ""},
		{tensor.Int32, `"Infinity"`, ""},
		{tensor.Uint8, "-0.0", "0"},
		{tensor.Uint8, "-0", "0"},
		{tensor.Uint8, "-1", ""},
		{tensor.Uint8, "256", ""},
		{tensor.Int8, "-128", "-128"},
		{tensor.Int8, "true", "1"},
		{tensor.Bool, "1.0", "true"},
		{tensor.Bool, "2", ""},
		{tensor.Bool, "null", ""},
		{tensor.Bool, `"true"`, ""},
		{tensor.Float64, "0.1", "0.1"},
		{tensor.Float64, "-0", "-0.0"},
		{tensor.Float64, "1e400", ""},
		{tensor.Float64, `"1.5"`, ""},
		{tensor.Float32, "0.1", "0.1"},
		{tensor.Float32, "1e39", ""},
		{tensor.Float32, "1e-60", "0.0"},
		{tensor.Float32, "3.4028235e38", "3.4028235e+38"},
		{tensor.Float32, `"-Infinity"`, `"-Infinity"`},
		{tensor.BFloat16, `"NaN"`, `"NaN"`},
		{tensor.Float16, "65520", ""},
		// Each of these reads as a float64 that lies halfway between two narrower floats.
		{tensor.Float32, "16777217.0000000000000001", "16777218.0"},
		{tensor.Float16, "2049", "2048.0"},
		{tensor.Float16, "2049.0000000000000000001", "2050.0"},
		{tensor.Float16, "-2050.9999999999999999999", "-2050.0"},
		{tensor.Float16, "65519.9999999999999999999", "65504.0"},
		{tensor.BFloat16, "2.570000000000000000001e2", "258.0"},
	} {
		got, err := tensor.ParseLiteral("x", []byte(c.text), c.dtype)
		if c.want == "" {
			wantRefusal(t, err, fault.Invalid, `"x"`, c.text, c.dtype.String())
		} else if err != nil || show(t, got) != `{"x":`+c.want+"}" {
			t.Errorf("%s as %s: got %v, %v; want %s", c.text, c.dtype, got, err, c.want)
		}
	}
}

func TestBadJSONIsRefusedByNameAndPosition(t *testing.T) {
	for _, c := range []struct {
		body  string
		code  fault.Code
		words []string
	}{
		{`{"int8": [[1, 2], [3, 4, 5]]}`, fault.Invalid, []string{`"int8"[1]`, "array of 3, want 2"}},
		{`{"int8": [[1, 2], 3]}`, fault.Invalid, []string{`"int8"[1]`, "got 3, want an array of 2"}},
		{`{"int8": [1, [2]]}`, fault.Invalid, []string{`"int8"[1]`, "got an array"}},
		{`{"int8": [[], [1]]}`, fault.Invalid, []string{`"int8"[1]`, "array of 1, want 0"}},
		{`{"int8": [[], [[]]]}`, fault.Invalid, []string{`"int8"[1][0]`, "got an array"}},
		{`{"int8": [{"a": 1}]}`, fault.Invalid, []string{`"int8"[0]`, "got an object"}},
		{`{"image": {"uint8": [[1, 2], [3, 256]]}}`, fault.Invalid, []string{`"image.uint8"[1][1]`, "256", "0 to 255"}},
		{"{\"int8\": [1, 2]}\n{\"int8\": [3]}", fault.Invalid, []string{"row 1", `"int8"`, "line 2"}},
		{`[{"int8": 1, "bool": 1}, {"int8": 2}]`, fault.Invalid, []string{"row 1", `"bool" is missing`}},
		{`[{"int8": 1}, {"int8": 2, "bool": 1}]`, fault.Invalid, []string{"row 1", `"bool"`, "earlier rows lack"}},
		{`{"int8": 1, "int8": 2}`, fault.Invalid, []string{`"int8" is given twice`}},
		{`{"a.int8": 1, "a": {"int8": 2}}`, fault.Invalid, []string{`"a.int8" is given twice`}},
		{`{"info": {}}`, fault.Invalid, []string{`"info" is an empty object`}},
		{`[1, 2]`, fault.Invalid, []string{"got 1, want an object"}},
		{`null`, fault.Invalid, []string{"got null, want an object"}},
		{`{"float32": "` + strings.Repeat("x", 1000) + `"}`, fault.Invalid, []string{"xxx..., want float32"}},
		{`{"int8": [1,`, fault.Malformed, []string{"ends in the middle"}},
		{`{"int8": `, fault.Malformed, []string{"ends in the middle"}},
		{`[{"int8": 1}`, fault.Malformed, []string{"ends in the middle"}},
		{"{\n  'int8': 1}", fault.Malformed, []string{"line 2, column 3"}},
		{`{"int8": [1,]}`, fault.Malformed, []string{"line 1"}},
		{`{"int8": 1}}`, fault.Malformed, []string{"line 1"}},
		{`{1: 1}`, fault.Malformed, []string{"line 1"}},
		{`{"float32": [1, NaN]}`, fault.Malformed, []string{"bare NaN", "column 17"}},
		{`{"float32": Infinity}`, fault.Malformed, []string{"bare NaN or Infinity"}},
		{`{"float32": -Infinity}`, fault.Malformed, []string{"bare NaN or Infinity"}},
		{string(pack(`{}`, "")), fault.Malformed, []string{"looks like safetensors"}},
		{string(pack(`{}`+strings.Repeat(" ", '8'-2), "")), fault.Malformed, []string{"looks like safetensors"}}, // starts as a number
		{`{"int8": ` + strings.Repeat("[", 50000), fault.TooLarge, []string{`"int8"`, "axes"}},
		{strings.Repeat(`{"a":`, 50000), fault.TooLarge, []string{"limit of 64"}},
	} {
		t.Run(c.body[:min(len(c.body), 40)], func(t *testing.T) {
			_, err := byName.JSON([]byte(c.body))
			wantRefusal(t, err, c.code, c.words...)
		})
	}
}

func TestALiteralTakesTheDTypeThatIsWritten(t *testing.T) {
	for text, want := range map[string]tensor.DType{
		"0": tensor.Int64, "[[1], [-2]]": tensor.Int64, "[true, 2]": tensor.Int64, "[2, false]": tensor.Int64,
		"0.0": tensor.Float32, "[1, 1e3]": tensor.Float32, `"NaN"`: tensor.Float32, "[]": tensor.Float32,
		"true": tensor.Bool, "[false]": tensor.Bool,
	} {
		if got, err := tensor.ParseLiteral("x", []byte(text), 0); err != nil || got.DType != want {
			t.Errorf("%s: got %s, %v; want %s", text, got.DType, err, want)
		}
	}
	for _, text := range []string{"", "1 2", "[1"} {
		_, err := tensor.ParseLiteral("x", []byte(text), 0)
		wantRefusal(t, err, fault.Malformed)
	}
}

func TestWriteJSONStopsAtTheWritersError(t *testing.T) {
	reader, writer := io.Pipe()
	reader.Close()
	endless := tensor.Tensor{Name: "x", DType: tensor.Int8, Shape: []int{math.MaxInt, 0}}
	if err := tensor.WriteJSON(writer, []tensor.Tensor{endless}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v, want the writer's error", err)
	}
}

func TestEvery16BitFloatSurvivesJSON(t *testing.T) {
	all := make([]uint16, 1<<16)
	for i := range all {
		all[i] = uint16(i)
	}
	for _, dtype := range []tensor.DType{tensor.Float16, tensor.BFloat16} {
		sent := tensor.Tensor{Name: dtype.String(), DType: dtype, Shape: []int{len(all)}, Data: elem.Bytes(all)}
		got, err := byName.JSON([]byte(show(t, sent)))
		if err != nil || !equalValues(got[0], sent) {
			t.Errorf("%s did not come back: %v", dtype, err)
		}
	}
}

func TestAMaskIsNotReadAsIDs(t *testing.T) {
	ids := tensor.Decoder{DTypeOf: func(string) (tensor.DType, error) { return tensor.Int64, nil }}
	_, err := ids.JSON([]byte(`{"_id": [false, true]}`))
	wantRefusal(t, err, fault.Invalid, "holds booleans")
	_, err = tensor.Convert(tensor.Tensor{Name: "_id", DType: tensor.Bool, Shape: []int{2}, Data: []byte{0, 1}}, tensor.Int64)
	wantRefusal(t, err, fault.Invalid, "holds booleans")
	for _, name := range []string{"_frame_index", "_frame_index.wrist"} {
		_, err = ids.JSON([]byte(`{"` + name + `": [[false, true]]}`))
		wantRefusal(t, err, fault.Invalid, "holds booleans")
		_, err = tensor.Convert(tensor.Tensor{Name: name, DType: tensor.Bool, Shape: []int{2}, Data: []byte{0, 1}}, tensor.Int32)
		wantRefusal(t, err, fault.Invalid, "holds booleans")
	}
	if got, err := ids.JSON([]byte(`{"x": [false, true]}`)); err != nil || show(t, got...) != `{"x":[0,1]}` {
		t.Errorf("got %v and %v, want a field's booleans as 0 and 1", got, err)
	}
}

func TestDefaultsCountTowardsMaxBytes(t *testing.T) {
	decoder := tensor.Decoder{
		DTypeOf:   func(string) (tensor.DType, error) { return tensor.Uint8, nil },
		DefaultOf: func(string) []byte { return []byte{7} },
		MaxBytes:  8,
	}
	got, err := decoder.JSON([]byte(`[{}, {"v": [1, 2]}, {}, {"v": [3, 4]}]`))
	if err != nil || string(got[0].Data) != "\x07\x07\x01\x02\x07\x07\x03\x04" {
		t.Errorf("got %v, %v", got, err)
	}
	for _, body := range []string{`[{}, {}, {}, {}, {"v": [1, 2]}]`, `[{"v": [1, 2]}, {}, {}, {}, {}]`} {
		if _, err := decoder.JSON([]byte(body)); fault.CodeOf(err) != fault.TooLarge {
			t.Errorf("%s: got %v, want too_large", body, err)
		}
	}
}
