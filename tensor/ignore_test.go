package tensor_test

import (
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

func ignoring(keys ...string) tensor.Decoder {
	decoder := byName
	decoder.Ignore = keys
	return decoder
}

func TestIgnoredKeysMayHoldAnythingInEveryFormOfJSON(t *testing.T) {
	const want = `{"int8":[1,2],"info.bool":[true,false]}`
	first := `{"host": "a", "int8": 1, "info": {"time": null, "bool": true}, "debug": {}}`
	second := `{"int8": 2, "info.time": [[1], [], {"x": "y"}], "info.bool": false, "host.name.first": 1e999, "host": 1}`
	for name, body := range map[string]string{
		"columns":       `{"h\u006fst": ["a", null], "int8": [1, 2], "info": {"time": {"s": "x"}, "bool": [true, false]}}`,
		"array of rows": "[" + first + "," + second + "]",
		"row to a line": first + "\n" + second,
		"later row":     `{"int8": 1, "info.bool": true} {"int8": 2, "debug": {"trace": "x"}, "info.bool": false}`,
	} {
		tensors, err := ignoring("host", "info.time", "debug.trace").JSON([]byte(body))
		if got := show(t, tensors...); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, want)
		}
	}
}

func TestIgnoreMatchesWholePartsOfNames(t *testing.T) {
	tensors, err := ignoring("int", "a", "int8.x", "bool").JSON([]byte(`{"int8": 1, "ab": {"bool": true}}`))
	if got, want := show(t, tensors...), `{"int8":1,"ab.bool":true}`; err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
	_, err = ignoring("info.time").JSON([]byte(`{"inf": {}}`))
	wantRefusal(t, err, fault.Invalid, "empty object")
}

func TestIgnoredValuesMustBeJSONWithinTheLimitOnNesting(t *testing.T) {
	decoder := ignoring("x")
	decoder.Limits, decoder.MaxBytes = tensor.Limits{Depth: 4, Rank: 1}, 1
	if _, err := decoder.JSON([]byte(`{"x": [[[1, 2, 3]]], "int8": 1}`)); err != nil {
		t.Error(err)
	}
	for _, deep := range []string{`[[[[1]]]]`, `{"a":{"a":{"a":{}}}}`, strings.Repeat("[", 1<<20)} {
		_, err := decoder.JSON([]byte(`{"x": ` + deep + `}`))
		wantRefusal(t, err, fault.TooLarge, "limit of 4")
	}
	for _, body := range []string{`{"x"`, `{"x":`, `{"x":}`, `{"x": [1}`, `{"x": [1,]}`, `{"x": "a`, `{"x": NaN}`, `{"x": {"a"}}`} {
		_, err := decoder.JSON([]byte(body))
		wantRefusal(t, err, fault.Malformed)
	}
}

func TestIgnoredSafetensorsAreDroppedWhateverTheirDType(t *testing.T) {
	const header = `{"info.time":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"int8":{"dtype":"I8","shape":[],"data_offsets":[3,4]},
		"scale":{"dtype":"F8_E5M2","shape":[2],"data_offsets":[4,6]}}`
	decoder := ignoring("info", "scale")
	decoder.MaxBytes = 1
	tensors, err := decoder.Safetensors(pack(header, "abc\x07de"))
	if got, want := show(t, tensors...), `{"int8":7}`; err != nil || got != want {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
	_, err = decoder.Safetensors(pack(header, "abc\x07d"))
	wantRefusal(t, err, fault.Malformed, "cut short")
	_, err = ignoring("info").Safetensors(pack(header, "abc\x07de")) // the header is cached by now
	wantRefusal(t, err, fault.Invalid, "F8_E5M2")
}
