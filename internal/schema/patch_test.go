package schema

import (
	"errors"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

// patchRollouts returns the definition that a patch gives a table of rollouts. In the patch, a field's name in capitals stands for that field.
func patchRollouts(t *testing.T, text string) (*Table, error) {
	t.Helper()
	fields := strings.NewReplacer(
		"IDS", `"ids": {"dtype": "int32", "ragged": "tokens"}`, "TEXT", `"text": {"dtype": "string"}`,
		"REWARD", `"reward": {"dtype": "float32", "late": true}`, "REF", `"ref": {"dtype": "float32", "late": true}`,
		"DONE", `"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`)
	original, err := ParseTable([]byte(fields.Replace(`{"capacity": 100, "fields": {IDS, TEXT, REWARD, REF, DONE},
		"episodes": {"reward": ""}, "sequence": {"length": 4, "stride": 2, "ends": "pad"},
		"ragged": {"tokens": {"capacity": 1000, "max": 300}, "text": {"capacity": 90000}},
		"consumers": {"all": {}, "none": {"needs": []}, "one": {"needs": ["ref"], "stride": 12}}}`)), 100, 8)
	if err != nil {
		t.Fatal(err)
	}
	patch, err := ParsePatch([]byte(fields.Replace(text)))
	if err != nil {
		t.Fatal(err)
	}
	return original.Patched(patch, 100, 8)
}

func TestAxesFollowAPatch(t *testing.T) {
	for patch, want := range map[string]string{
		`{"capacity": 200}`:               `{"text":{"capacity":180000,"max":180000},"tokens":{"capacity":2000,"max":300}}`,
		`{"capacity": 10}`:                `{"text":{"capacity":9000,"max":9000},"tokens":{"capacity":300,"max":300}}`,
		`{"fields": {TEXT, DONE}}`:        `{"text":{"capacity":90000,"max":90000}}`,
		`{"fields": {IDS, REWARD, DONE}}`: `{"tokens":{"capacity":1000,"max":300}}`,

		`{"ragged": {"tokens": {"capacity": 50}}}`:                          `{"text":{"capacity":90000,"max":90000},"tokens":{"capacity":50,"max":50}}`,
		`{"ragged": {"tokens": {"capacity": 50}, "text": {"max": 7}}}`:      `{"text":{"capacity":90000,"max":7},"tokens":{"capacity":50,"max":50}}`,
		`{"ragged": {"tokens": {"capacity": 50}, "text": {"capacity": 7}}}`: `{"text":{"capacity":7,"max":7},"tokens":{"capacity":50,"max":50}}`,

		`{"capacity": 10, "fields": {DONE, "new": {"dtype": "string", "default": ""}}}`: `{"new":{"capacity":2560,"max":2560}}`,
	} {
		if table, err := patchRollouts(t, patch); err != nil {
			t.Errorf("%s: %v", patch, err)
		} else if got := string(Encode(table.Ragged)); got != want {
			t.Errorf("%s gives %s, want %s", patch, got, want)
		}
	}
}

func TestConsumersFollowAPatch(t *testing.T) {
	for patch, want := range map[string]string{ // the needs and the stride of all, none and one
		`{"fields": {DONE, REWARD, REF, "value": {"dtype": "int8", "late": true}}}`: `[["ref","reward","value"],2,[],2,["ref"],12]`,
		`{"fields": {DONE, REWARD, "ref": {"dtype": "float32"}}}`:                   `[["reward"],2,[],2,[],12]`,
		`{"fields": {DONE}}`: `[[],2,[],2,[],12]`,
		`{"sequence": {"length": 4, "stride": 3, "ends": "pad"}}`: `[["ref","reward"],3,[],3,["ref"],12]`,
		`{"sequence": null}`: `[["ref","reward"],null,[],null,["ref"],null]`,
	} {
		table, err := patchRollouts(t, patch)
		if err != nil {
			t.Errorf("%s: %v", patch, err)
			continue
		}
		var got []any
		for _, name := range table.ConsumerNames() {
			got = append(got, table.Consumers[name].Needs, table.Consumers[name].Stride)
		}
		if string(Encode(got)) != want {
			t.Errorf("%s gives %s, want %s", patch, Encode(got), want)
		}
	}
}

func TestTheFirstLateFieldDoesNotGuessWhoNeedsIt(t *testing.T) {
	const fields, consumers = `"fields": {"x": {"dtype": "int8"}, "reward": {"dtype": "int8", "late": true}}`, `"consumers": {"score": {"needs": []}}`
	original, err := ParseTable([]byte(`{"capacity": 8, "fields": {"x": {"dtype": "int8"}}, `+consumers+`}`), 100, 8)
	if err != nil {
		t.Fatal(err)
	}
	patch, _ := ParsePatch([]byte(`{` + fields + `}`))
	if _, err := original.Patched(patch, 100, 8); !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), `give "consumers"`) {
		t.Errorf("with no consumers, got %v", err)
	}
	patch, _ = ParsePatch([]byte(`{` + fields + `, ` + consumers + `}`))
	if table, err := original.Patched(patch, 100, 8); err != nil || len(table.Consumers["score"].Needs) > 0 {
		t.Errorf("with consumers, got %v, %v", table, err)
	}
}

func TestAPatchCannotReinterpretStoredSteps(t *testing.T) {
	for patch, want := range map[string]string{
		`{"fields": {DONE, "ids": {"dtype": "int32"}}}`:                          `is int32 [] on the axis "tokens" and cannot become int32 []`,
		`{"fields": {DONE, TEXT, "ids": {"dtype": "int32", "ragged": "text"}}}`:  `cannot become int32 [] on the axis "text"`,
		`{"fields": {DONE, "text": {"dtype": "uint8", "ragged": "text"}}}`:       `is a string and cannot become uint8`,
		`{"fields": {DONE, IDS, "tokens": {"dtype": "string", "default": "a"}}}`: `"tokens" takes no "default" while other fields are on its axis`,
		`{"fields": {DONE, "note": {"dtype": "string"}}}`:                        `needs a "default"`,
	} {
		if _, err := patchRollouts(t, patch); !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want invalid with %q", patch, err, want)
		}
	}
}
