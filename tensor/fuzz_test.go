package tensor_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"math/big"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/tensor"
)

const mostDecoded = 4 << 10

// strictTo decodes every tensor to one dtype, within small limits.
func strictTo(choice uint8) tensor.Decoder {
	return tensor.Decoder{
		DTypeOf:  func(string) (tensor.DType, error) { return tensor.Bool + tensor.DType(choice)%tensor.Float64, nil },
		Limits:   tensor.Limits{Rank: 2, Tensors: 1, Depth: 8},
		MaxBytes: mostDecoded,
	}
}

// decodeSoundly checks what holds for any body in either format. It reports false for a refusal.
func decodeSoundly(t *testing.T, decode func([]byte) ([]tensor.Tensor, error), body []byte) (tensors []tensor.Tensor, ok bool) {
	var err error
	sent := bytes.Clone(body)
	fuzztest.Within(t, 1<<20+100*len(body), func() { tensors, err = decode(body) })
	if !bytes.Equal(body, sent) {
		t.Fatal("the body was changed")
	}
	if fuzztest.Refused(t, err) {
		return nil, false
	}
	names, total := map[string]bool{}, 0
	for _, x := range tensors {
		size, valid := tensor.Spec{DType: x.DType, Shape: x.Shape}.Size()
		total += size
		if !valid || size != len(x.Data) || !elem.Aligned(x.Data, x.DType.Size()) || names[x.Name] || len(x.Shape) > 5 ||
			total > mostDecoded || x.DType == tensor.Bool && len(bytes.Trim(x.Data, "\x00\x01")) > 0 {
			t.Fatalf("%+v is not sound", x)
		}
		names[x.Name] = true
	}
	return tensors, true
}

func isDropped(name string) bool {
	return strings.HasPrefix(name+".", "b.") || strings.HasPrefix(name+".", "c.d.")
}

// checkIgnoring decodes body without the keys b and c.d. If the whole body was accepted, as all, the rest must be the same.
func checkIgnoring(t *testing.T, decoder tensor.Decoder, format func(tensor.Decoder, []byte) ([]tensor.Tensor, error),
	body []byte, all []tensor.Tensor, accepted bool,
) (rest []tensor.Tensor, ok bool) {
	decoder.Ignore = []string{"b", "c.d"}
	rest, ok = decodeSoundly(t, func(body []byte) ([]tensor.Tensor, error) { return format(decoder, body) }, body)
	dropped := func(x tensor.Tensor) bool { return isDropped(x.Name) }
	if slices.ContainsFunc(rest, dropped) || accepted && (!ok || !slices.EqualFunc(rest, slices.DeleteFunc(slices.Clone(all), dropped), equalTensors)) {
		t.Fatalf("ignoring %v of %v left %v", decoder.Ignore, all, rest)
	}
	return rest, ok
}

func equalTensors(a, b tensor.Tensor) bool { return equalValues(a, b) && equalShapes(a.Shape, b.Shape) }

// FuzzSafetensors takes the header apart from the data, so that the length before it is right unless skewed.
func FuzzSafetensors(f *testing.F) {
	file, err := os.ReadFile("testdata/reference.safetensors")
	if err != nil {
		f.Fatal(err)
	}
	end := 8 + binary.LittleEndian.Uint64(file)
	for dtype := range uint8(tensor.Float64) {
		f.Add(string(file[8:end]), string(file[end:]), int8(0), dtype)
		f.Add(`{"a":{"dtype":"F64","shape":[1],"data_offsets":[0,8]}}`, "\x00\x00\x00\x00\x00\x00\xf0\x3f", int8(0), dtype)
		f.Add(`{"b":{"dtype":"BF16","shape":[],"data_offsets":[8,10]},"a":{"dtype":"I64","shape":[1,1],"data_offsets":[0,8]}} `,
			"\x01\x00\x00\x00\x00\x00\x00\x00\x80\x3f", int8(0), dtype)
	}
	f.Add(`{"__metadata__":{"a":"\u00e9"},"e":{"shape":[4611686018427387904,0],"dtype":"U8","data_offsets":[0,0]}}`, "", int8(0), uint8(8))
	f.Add(`{"a":{"dtype":"U8","shape":[1],"data_offsets":[null,1]}}`, "x", int8(0), uint8(1))
	f.Add(`{"b.c":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[0,1]},"bc":{"dtype":"U8","shape":[],"data_offsets":[1,2]}}`, "xy", int8(0), uint8(1))
	f.Add(`{}`, "  ", int8(2), uint8(1))
	f.Fuzz(func(t *testing.T, header, data string, skew int8, dtype uint8) {
		body := pack(header, data)
		binary.LittleEndian.PutUint64(body, uint64(len(header)+int(skew)))
		converting := strictTo(dtype)
		keeping := tensor.Decoder{Limits: converting.Limits, MaxBytes: mostDecoded}
		kept, ok := decodeSoundly(t, keeping.Safetensors, body)
		converted, fits := decodeSoundly(t, converting.Safetensors, body) // by now the header is remembered
		checkIgnoring(t, keeping, tensor.Decoder.Safetensors, body, kept, ok)
		if !ok {
			if fits && len(data) <= mostDecoded {
				t.Fatalf("refused as it is, but converted to %v", converted)
			}
			return
		}
		agreeWithHeader(t, body, kept)
		again, err := keeping.Safetensors(encode(kept...))
		if err != nil || !slices.EqualFunc(sortedByName(again), sortedByName(kept), equalTensors) {
			t.Fatalf("%v came back as %v, %v", kept, again, err)
		}
		for i, to := range converted {
			for j := range len(to.Data) / to.DType.Size() {
				want, fits := modelConvert(exact(kept[i], j), to.DType)
				if got := exact(to, j); !fits || (got == nil) != (want == nil) || want != nil && got.Cmp(want) != 0 {
					t.Fatalf("element %d of %v became %v in %s, want %v", j, kept[i], got, to.DType, want)
				}
			}
		}
	})
}

func sortedByName(tensors []tensor.Tensor) []tensor.Tensor {
	return slices.SortedFunc(slices.Values(tensors), func(a, b tensor.Tensor) int { return strings.Compare(a.Name, b.Name) })
}

// agreeWithHeader reads an accepted body's header again, with another JSON library.
func agreeWithHeader(t *testing.T, body []byte, tensors []tensor.Tensor) {
	end := 8 + binary.LittleEndian.Uint64(body)
	var header map[string]map[string]json.RawMessage
	if err := json.Unmarshal(body[8:end], &header); err != nil {
		t.Fatal(err)
	}
	if delete(header, "__metadata__"); len(header) != len(tensors) {
		t.Fatalf("got %d tensors, want %d", len(tensors), len(header))
	}
	for _, x := range tensors {
		var shape, offsets []*int
		err := errors.Join(json.Unmarshal(header[x.Name]["shape"], &shape), json.Unmarshal(header[x.Name]["data_offsets"], &offsets))
		if err != nil || slices.Contains(slices.Concat(shape, offsets), nil) ||
			!slices.EqualFunc(shape, x.Shape, func(a *int, b int) bool { return *a == b }) ||
			!bytes.Equal(x.Data, body[end:][*offsets[0]:*offsets[1]]) {
			t.Fatalf("got %+v for %s: %v", x, header[x.Name], err)
		}
	}
}

func FuzzJSON(f *testing.F) {
	for dtype := range uint8(tensor.Float64) {
		f.Add([]byte(`{"a": [[0, 1.0], [true, 10e-1]], "b": {"c": -0, "\u0064": [[], []]}}`), dtype)
		f.Add([]byte(`[{"a": 127, "b.c": [65504]}, {"b": {"c": [2049.0000000000000000001]}, "a": -128}]`), dtype)
		f.Add([]byte(`{"a": [18446744073709551615, 9223372036854775807, 3.4028235e38, 1e-46]}`), dtype)
		f.Add([]byte("\ufeff{\"a\": \"NaN\"}\r\n\r\n{\"a\": \"-Infinity\"}\n"), dtype)
	}
	f.Add([]byte("\xff\xfe{\x00\"\x00a\x00\"\x00:\x001\x00}\x00"), uint8(1))
	f.Add([]byte(`{"a": NaN}`), uint8(11))
	f.Add([]byte(`[{"a": 1, "b": [null, {"x": "y"}, [1]], "c": {}}, {"c": {"d": "e"}, "b.f": {}, "a": 2}]`), uint8(1))
	f.Fuzz(func(t *testing.T, body []byte, dtype uint8) {
		decoder := strictTo(dtype)
		tensors, ok := decodeSoundly(t, decoder.JSON, body)
		if rest, ok := checkIgnoring(t, decoder, tensor.Decoder.JSON, body, tensors, ok); ok {
			agreeWithText(t, body, rest, isDropped)
		}
		if !ok {
			return
		}
		agreeWithText(t, body, tensors, func(string) bool { return false })
		decoder.Limits = tensor.Limits{} // stacking rows has added an axis
		again, err := decoder.JSON([]byte(show(t, tensors...)))
		if err != nil || !slices.EqualFunc(again, tensors, equalTensors) {
			t.Fatalf("%v came back as %v, %v", tensors, again, err)
		}
	})
}

// agreeWithText reads an accepted body again, with another JSON library and in arbitrary precision.
func agreeWithText(t *testing.T, body []byte, tensors []tensor.Tensor, dropped func(name string) bool) {
	values := json.NewDecoder(transform.NewReader(bytes.NewReader(body), unicode.BOMOverride(transform.Nop)))
	values.UseNumber()
	leaves := map[string][]any{}
	for {
		if err := collect(values, "", "", leaves); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
	}
	maps.DeleteFunc(leaves, func(name string, _ []any) bool { return dropped(name) })
	for _, x := range tensors {
		if count := len(x.Data) / x.DType.Size(); count != len(leaves[x.Name]) {
			t.Fatalf("%+v has %d elements, want those of %v", x, count, leaves[x.Name])
		}
		for i, leaf := range leaves[x.Name] {
			number, _ := leaf.(json.Number)
			if len(number) > 200 || strings.ContainsAny(string(number[:max(0, len(number)-5)]), "eE") {
				continue // too much for the model
			}
			if written, _, err := big.ParseFloat(string(number), 10, 2000, big.ToNearestEven); err == nil && !isNearest(x, i, written) {
				t.Fatalf("%s became the %s %v", number, x.DType, exact(x, i))
			}
		}
		delete(leaves, x.Name)
	}
	if len(leaves) > 0 {
		t.Fatalf("%v was left out", leaves)
	}
}

// isNearest reports whether element i is the number written or, for a float, no farther from it than its neighbours.
func isNearest(x tensor.Tensor, i int, written *big.Float) bool {
	got := exact(x, i)
	if got == nil || got.IsInf() {
		return false
	}
	distance := func(to *big.Float) *big.Float { d := new(big.Float).Sub(written, to); return d.Abs(d) }
	if !x.DType.IsFloat() {
		return distance(got).Cmp(big.NewFloat(1e-300)) < 0
	}
	var word [1]uint64
	copy(elem.Bytes(word[:]), x.Data[i*x.DType.Size():][:x.DType.Size()])
	for _, bits := range []uint64{word[0] - 1, word[0] + 1} {
		if other := exact(tensor.Tensor{DType: x.DType, Data: elem.Bytes([]uint64{bits})}, 0); other != nil && distance(other).Cmp(distance(got)) < 0 {
			return false
		}
	}
	return true
}

// collect adds the elements of the next value to leaves, under their flattened names.
func collect(values *json.Decoder, name, dot string, leaves map[string][]any) error {
	token, err := values.Token()
	if _, nests := token.(json.Delim); !nests {
		if err == nil {
			leaves[name] = append(leaves[name], token)
		}
		return err
	}
	for values.More() {
		inner, innerDot := name, dot
		if token == json.Delim('{') {
			key, _ := values.Token() // an error comes again with the value
			text, _ := key.(string)
			inner, innerDot = name+dot+text, "."
		}
		if err := collect(values, inner, innerDot, leaves); err != nil {
			return err
		}
	}
	_, err = values.Token()
	return err
}
