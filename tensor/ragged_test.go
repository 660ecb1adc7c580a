package tensor_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/tensor"
)

var rolloutForms = map[string]tensor.Form{
	"ids":   {Axis: "t"},
	"pairs": {Axis: "t", Shape: []int{2}},
	"ref":   {Axis: "t", Late: true},
	"mask":  {Axis: "t"}, // has a default
	"other": {Axis: "u"},
	"text":  {Axis: "text", IsString: true},
	"tag":   {Axis: "tag", IsString: true}, // has a default
	"score": {Late: true},
	"point": {Late: true, Shape: []int{2}},
}

func rolloutForm(name string) tensor.Form { return rolloutForms[name] }

// rollouts decodes an append to a table with the fields above. Any other name is a plain field.
var rollouts = tensor.Decoder{
	DTypeOf: func(name string) (tensor.DType, error) {
		switch {
		case rolloutForms[name].IsString:
			return tensor.Uint8, nil
		case strings.HasPrefix(name, "_length."):
			return tensor.Int64, nil
		case strings.HasPrefix(name, "_has."):
			return tensor.Bool, nil
		}
		return tensor.Int16, nil
	},
	DefaultOf: func(name string) []byte { return map[string][]byte{"mask": {7, 0}, "tag": []byte("ab")}[name] },
	FormOf:    rolloutForm,
}

func showRagged(t interface{ Fatal(...any) }, tensors ...tensor.Tensor) string {
	var b strings.Builder
	if err := tensor.WriteRaggedJSON(&b, tensors, rolloutForm); err != nil {
		t.Fatal(err)
	}
	return strings.TrimSuffix(b.String(), "\n")
}

// raggedBodies gives each body's tensors, with their values end to end.
var raggedBodies = [][2]string{
	{`{"ids": [[1, 2], [], [3]]}`, `{"ids":[1,2,3],"_length.t":[2,0,1]}`},
	{`[{"ids": [1, 2]}, {"ids": []}, {"ids": [3]}]`, `{"ids":[1,2,3],"_length.t":[2,0,1]}`},
	{`{"ids": []} {"ids": [3]}`, `{"ids":[3],"_length.t":[0,1]}`},
	{`{"ids": [1, 2]}`, `{"ids":[1,2],"_length.t":2}`},
	{`{"ids" : [ [1, 2]]}`, `{"ids":[1,2],"_length.t":[2]}`},
	{`{"ids": [[]]}`, `{"ids":[],"_length.t":[0]}`},
	{`[{"ids": []}]`, `{"ids":[],"_length.t":[0]}`},
	{`{"ids": [], "other": []}`, `{"ids":[],"other":[],"_length.t":[],"_length.u":[]}`},
	{`{"ids": [], "x": [], "text": [], "point": []}`, `{"ids":[],"x":[],"text":[],"point":[],"_length.t":[],"_length.text":[]}`},
	{`{"ids": [], "x": 4}`, `{"ids":[],"x":4,"_length.t":0}`},
	{`{"ids": [], "text": ""}`, `{"ids":[],"text":[],"_length.t":0,"_length.text":0}`},
	{`{"ids": [], "other": [5]}`, `{"ids":[],"other":[5],"_length.t":0,"_length.u":1}`},
	{`{"ids": [], "_length.t": 0}`, `{"ids":[],"_length.t":0}`},
	{`{"ids": [[[], [1]], [[2, 3], []]]}`, `{"ids":[1,2,3],"_length.t":[[0,1],[2,0]]}`},
	{`[{"ids": [[], [1]]}, {"ids": [[2, 3], []]}]`, `{"ids":[1,2,3],"_length.t":[[0,1],[2,0]]}`},
	{`{"pairs": [[1, 2], [3, 4]]}`, `{"pairs":[[1,2],[3,4]],"_length.t":2}`},
	{`{"pairs": [[], [[3, 4]]], "ids": [[], [1]]}`, `{"pairs":[[3,4]],"ids":[1],"_length.t":[0,1]}`},
	{`{"ids": [1], "pairs": [[[3, 4]]]}`, `{"ids":[1],"pairs":[[3,4]],"_length.t":1}`},
	{`{"_length": {"t": [1, 0]}, "ids": [[1], []]}`, `{"_length.t":[1,0],"ids":[1]}`},
	{`{"text": "NaN"}`, `{"text":[78,97,78],"_length.text":3}`},
	{`{"text": ["é\n", "", "\ud83d\ude00\u0000"]}`, `{"text":[195,169,10,240,159,152,128,0],"_length.text":[3,0,5]}`},
	{`{"text": [["a", "["], ["", "b"]]}`, `{"text":[97,91,98],"_length.text":[[1,1],[0,1]]}`},

	{`[{"x": 1}, {"x": 2, "score": 5}, {"x": 3, "score": null}]`, `{"x":[1,2,3],"score":[0,5,0],"_has.score":[false,true,false]}`},
	{`{"score": null} {"score": 5} {}`, `{"score":[0,5,0],"_has.score":[false,true,false]}`},
	{`{"score": [null, 5], "point": [[1, 2], null]}`, `{"score":[0,5],"point":[[1,2],[0,0]],"_has.score":[false,true],"_has.point":[true,false]}`},
	{`[{"score": 1}, {"score": 2}]`, `{"score":[1,2]}`},
	{`{"x": [1, 2], "score": null, "ref": null}`, `{"x":[1,2]}`},
	{`[{"x": 1, "score": null}]`, `{"x":[1]}`},
	{`{"point": [1, 2], "score": 0}`, `{"point":[1,2],"score":0}`},
	{`{"score": [null, 5, 6], "_has.score": [false, false, true]}`, `{"score":[0,5,6],"_has.score":[false,false,true]}`},
	{`[{"ids": [1, 2]}, {"ref": [9], "ids": [3]}, {"ids": [4]}]`, `{"ids":[1,2,3,4],"ref":[0,0,9,0],"_length.t":[2,1,1],"_has.ref":[false,true,false]}`},
	{`{"ref": [null, [9]], "ids": [[1, 2], [3]]}`, `{"ref":[0,0,9],"ids":[1,2,3],"_length.t":[2,1],"_has.ref":[false,true]}`},
	{`[{"ids": [1, 2]}, {"ids": [3], "mask": [0]}]`, `{"ids":[1,2,3],"mask":[7,7,0],"_length.t":[2,1]}`},
	{`[{"mask": [0]}, {}]`, `{"mask":[0],"_length.t":[1,0]}`},
	{`[{"mask": [0], "_length.t": 1}, {"_length.t": 2}]`, `{"mask":[0,7,7],"_length.t":[1,2]}`},
	{`[{}, {"tag": "c"}, {}]`, `{"tag":[97,98,99,97,98],"_length.tag":[2,1,2]}`},
}

func TestJSONRowsAreJoinedEndToEnd(t *testing.T) {
	for _, c := range raggedBodies {
		tensors, err := rollouts.JSON([]byte(c[0]))
		if got := show(t, tensors...); err != nil || got != c[1] {
			t.Errorf("%s: got %s, %v; want %s", c[0], got, err, c[1])
		}
	}
}

// badRaggedBodies gives each body, and then the words of its refusal.
var badRaggedBodies = [][]string{
	{`{"ids": [[1], [2, 3]], "ref": [[1], [2]]}`, `"ref"[1] has the length 1`, `"ids" has 2`, `axis "t"`},
	{`[{"ids": [1]}, {"ref": [], "ids": [2]}]`, "row 1", `"ids"`, `"ref" has 0`, `axis "t"`},
	{`{"ids": [[1], [2]], "mask": [[1]]}`, `"ids"`, `"mask"`, `axis "t"`},
	{`{"ids": [[1], [2]], "mask": [[[1], [2]]]}`, `"ids"`, `"mask"`, "[1 2]"},
	{`{"ids": [[1], [2]], "_length.t": [1, 2]}`, `"_length.t"[1] is 2`, `"ids" has the length 1`},
	{`{"ids": [1, 2, 3], "_length.t": [1, 2]}`, `"_length.t"`, `"ids"`},
	{`[{"mask": [], "_length.t": 0}, {"_length.t": -1}]`, `"_length.t"[1] is -1`},
	{`{"ids": 1}`, `"ids"`, "want an array"},
	{`{"ids": null}`, `"ids"`, "got null"},
	{`{"ids": [[1], 2]}`, `"ids"[1]`, "want an array"},
	{`{"ids": [1, [2]]}`, `"ids"[1]`, "got an array"},
	{`{"ids": [[[[1]]]]}`, `"ids"[0][0][0]`, "got an array"},
	{`{"ids": [[[1]], [[1], [2]]]}`, `"ids"[1]`, "got an array of 2, want 1"},
	{`{"ids": [[1, 70000]]}`, `"ids"[0][1]`, "int16"},
	{`{"pairs": [1, 2]}`, `"pairs"[0]`, "shape is [2]"},
	{`{"pairs": [[[1, 2, 3]]]}`, `"pairs"[0][0]`, "got an array of 3, want 2"},
	{`[{"ids": [1]}, {}]`, `"ids" is missing`},
	{`[{}, {"text": ""}]`, `"text"`, "earlier rows lack it"},
	{`[{"mask": null}]`, `"mask"`, "got null"},
	{`{"score": null, "score": 1}`, `"score" is given twice`},
	{`{"point": [1, null]}`, `"point"[1]`, "got null"},
	{`{"score": [null], "_has.score": [true]}`, `"_has.score"[0] is true`},
	{`{"text": 4}`, `"text"`, "want a string"},
	{`{"text": [104, 105]}`, `"text"[0]`, "want a string"},
	{`{"text": ["a", "\ud800"]}`, `"text"[1]`, "not valid text"},
	{`{"text": "\udc00\ud800"}`, `"text"`, "not valid text"},
	{`{"text": "\q"}`, `"text"`, "not valid text"},
	{"{\"text\": \"a\xff\"}", `"text"`, "UTF-8"},
	{"\ufeff{\"text\": \"a\xc3\"}", `"text"`, "UTF-8"},
}

func TestBadRaggedRowsAreRefusedByName(t *testing.T) {
	for _, c := range badRaggedBodies {
		t.Run(c[0], func(t *testing.T) {
			_, err := rollouts.JSON([]byte(c[0]))
			wantRefusal(t, err, fault.Invalid, c[1:]...)
		})
	}
	_, err := rollouts.JSON([]byte(`{"text": "cut sho`))
	wantRefusal(t, err, fault.Malformed, "ends in the middle")
}

func TestBrokenUTF16ChangesNoString(t *testing.T) {
	_, err := rollouts.JSON([]byte("\xff\xfe{\x00\"\x00t\x00e\x00x\x00t\x00\"\x00:\x00\"\x00\x00\xd8\"\x00}\x00"))
	wantRefusal(t, err, fault.Malformed, "half a surrogate pair")
	for _, mark := range []string{"", "\ufeff"} {
		if got, err := rollouts.JSON([]byte(mark + "{\"text\": \"\ufffd\"}")); err != nil || string(got[0].Data) != "\ufffd" {
			t.Errorf("U+FFFD in UTF-8 became %v, %v", got, err)
		}
	}
}

func TestStringsSurviveUTF16AndLongReplies(t *testing.T) {
	text := "a" + strings.Repeat("😀\x01é", 20_000) // the writer's pieces end within characters
	quoted, _ := json.Marshal(text)
	body, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(`{"text":` + string(quoted) + `}`)
	tensors, err := rollouts.JSON([]byte(body))
	if err != nil {
		t.Fatal(err)
	}
	var reply struct{ Text string }
	if err := json.Unmarshal([]byte(showRagged(t, tensors...)), &reply); err != nil || reply.Text != text {
		t.Errorf("got %.60q, %v; want %.60q", reply.Text, err, text)
	}
}

func TestTheLimitCountsStringsLengthsAndFilledRows(t *testing.T) {
	limited := rollouts
	limited.MaxBytes = 1000
	for name, body := range map[string]string{
		"a string":      `{"text": "` + strings.Repeat("a", 1001) + `"}`,
		"empty rows":    `{"ids": [` + strings.Repeat("[],", 1e5) + `[]]}`,
		"empty strings": `{"text": [` + strings.Repeat(`"",`, 1e5) + `""]}`,
		"nulls":         `{"point": [` + strings.Repeat("null,", 300) + `null]}`,
		"late steps":    `[{"ids": [], "ref": []}, {"ids": [` + strings.Repeat("0,", 300) + `0]}]`,
		"stated length": `[{"mask": [], "_length.t": 0}, {"_length.t": 9223372036854775807}, {"_length.t": 9223372036854775807}]`,
	} {
		text := []byte(body)
		var err error
		fuzztest.Within(t, len(text)+32<<10, func() { _, err = limited.JSON(text) })
		if !errors.Is(err, fault.TooLarge) {
			t.Errorf("%s: got %v, want too_large", name, err)
		}
	}
}

func TestMemoryThatTheTextDoesNotShowIsReservedFirst(t *testing.T) {
	decoder, full := rollouts, errors.New("full")
	decoder.Reserve = func(bytes int) error { return map[bool]error{true: full}[bytes >= 2e9] }
	fuzztest.Within(t, 32<<10, func() {
		if _, err := decoder.JSON([]byte(`[{"mask": [], "_length.t": 0}, {"_length.t": 1000000000}]`)); !errors.Is(err, full) {
			t.Errorf("got %v, want the refusal of Reserve", err)
		}
	})
}

// Rows that another library writes, in both forms, decode to what NewRagged and JoinStrings make, and are written back as they came.
func TestRaggedJSONRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(1, 4).Draw(t, "rows")
		rows, steps, texts := make([]map[string]any, n), make([]tensor.Tensor, n), make([]string, n)
		columns, lengths, data := map[string][]any{}, make([]int64, n), []byte{}
		for i := range rows {
			pairs := append([][2]int16{}, rapid.SliceOfN(rapid.Make[[2]int16](), 0, 3).Draw(t, "pairs")...)
			steps[i] = tensor.Tensor{DType: tensor.Int16, Shape: []int{len(pairs), 2}, Data: elem.Bytes(pairs)}
			lengths[i], data = int64(len(pairs)), append(data, steps[i].Data...)
			texts[i] = rapid.String().Draw(t, "text")
			rows[i] = map[string]any{"pairs": pairs, "text": texts[i]}
			columns["pairs"], columns["text"] = append(columns["pairs"], pairs), append(columns["text"], texts[i])
		}
		pairs, err := tensor.NewRagged(tensor.Tensor{Name: "pairs", DType: tensor.Int16, Shape: []int{len(data) / 4, 2}, Data: data},
			tensor.Tensor{Name: "_length.t", DType: tensor.Int64, Shape: []int{n}, Data: elem.Bytes(lengths)})
		if err != nil {
			t.Fatal(err)
		}
		text := tensor.JoinStrings("text", texts)
		want := []tensor.Tensor{pairs.Values, text.Values, pairs.Lengths, text.Lengths}
		asRows, _ := json.Marshal(rows)
		asColumns, _ := json.Marshal(columns)
		for _, body := range []string{string(asRows), string(asColumns), showRagged(t, want...)} {
			if got, err := rollouts.JSON([]byte(body)); err != nil || !slices.EqualFunc(got, want, equalTensors) {
				t.Fatalf("%s became %v, %v; want %v", body, got, err, want)
			}
		}
		var written struct {
			Pairs [][][2]int16
			Text  []string
		}
		if err := json.Unmarshal([]byte(showRagged(t, want...)), &written); err != nil || !slices.Equal(written.Text, texts) ||
			fmt.Sprint(written.Pairs) != fmt.Sprint(columns["pairs"]) {
			t.Fatalf("wrote %v, %v; want %v", written, err, columns)
		}
		for i := range pairs.Len() {
			if steps[i].Name = "pairs"; !equalTensors(pairs.Row(i), steps[i]) || text.Strings()[i] != texts[i] {
				t.Fatalf("row %d is %v and %q, want %v and %q", i, pairs.Row(i), text.Strings()[i], steps[i], texts[i])
			}
		}
	})
}

func TestRepliesNestAsTheirLengthsDo(t *testing.T) {
	for _, text := range []string{
		`{"ids":[[[],[1]],[[2,3],[]]],"text":[["a",""],["\"","NaN"]],"_length.t":[[0,1],[2,0]],"_length.text":[[1,0],[1,3]]}`,
		`{"pairs":[[1,2]],"text":"<b>","_length.t":1,"_length.text":3}`,
		`{"pairs":[],"text":[],"_length.t":[],"_length.text":[]}`,
	} {
		tensors, err := rollouts.JSON([]byte(text))
		if got := showRagged(t, tensors...); err != nil || got != text {
			t.Errorf("got %s, %v; want %s", got, err, text)
		}
	}
}

func TestLengthsThatDoNotFitTheValuesAreRefused(t *testing.T) {
	values := tensor.JoinStrings("text", []string{"abc"}).Values
	for _, lengths := range [][]int64{{1, 1}, {2, 2}, {4, -1}, {-1, 4}, {1 << 62, 1 << 62, 1 << 62, 1<<62 + 3}} {
		_, err := tensor.NewRagged(values, tensor.Tensor{Name: "_length.text", DType: tensor.Int64, Shape: []int{len(lengths)}, Data: elem.Bytes(lengths)})
		wantRefusal(t, err, fault.Invalid, `"text"`, `"_length.text"`)
	}
	err := tensor.WriteRaggedJSON(new(strings.Builder), []tensor.Tensor{values}, rolloutForm)
	wantRefusal(t, err, fault.Invalid, `no tensor "_length.text"`)
}

func FuzzRaggedJSON(f *testing.F) {
	for _, c := range raggedBodies {
		f.Add([]byte(c[0]))
	}
	for _, c := range badRaggedBodies {
		f.Add([]byte(c[0]))
	}
	decoder := rollouts
	decoder.Limits, decoder.MaxBytes = tensor.Limits{Rank: 2, Depth: 8}, mostDecoded
	f.Fuzz(func(t *testing.T, body []byte) {
		tensors, ok := decodeSoundly(t, decoder.JSON, body)
		if !ok {
			return
		}
		text := showRagged(t, tensors...) // which checks each field against its lengths
		if slices.ContainsFunc(tensors, func(x tensor.Tensor) bool { return len(x.Shape) > 2 || len(x.Shape) > 0 && len(x.Data) == 0 }) {
			return // the text cannot show the axes after an empty one, and rows may add an axis past the limit
		}
		if again, err := rollouts.JSON([]byte(text)); err != nil || !slices.EqualFunc(again, tensors, equalTensors) {
			t.Fatalf("%v came back from %s as %v, %v", tensors, text, again, err)
		}
	})
}
