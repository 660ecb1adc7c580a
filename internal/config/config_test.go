package config

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/testing/texttest"
)

// firstTable returns the JSON that a file gives for its first table.
func firstTable(t *testing.T, text string) (string, error) {
	t.Helper()
	c, err := Load(texttest.WriteFile(t, "c.yaml", text))
	if err != nil {
		return "", err
	}
	return string(c.definitions[graph.Table][0].json), nil
}

func TestYAMLScalarsMeanWhatUsersExpect(t *testing.T) {
	for text, want := range map[string]string{
		"0": "0", "0.0": "0.0", "-0.0": "-0.0", "+3": "3", "5.": "5e+00", "-.5": "-5e-01", "00.5": "5e-01",
		"1e-6": "1e-6", "1E6": "1E6", "1_000_000": "1000000", "1_000.5": "1.0005e+03", "0xff": "255", "0o17": "15",
		"18446744073709551615": "18446744073709551615", "-9223372036854775807": "-9223372036854775807",
		"0.1000000000000000000001": "0.1000000000000000000001",
		".nan":                     `"NaN"`, "-.Inf": `"-Infinity"`, "True": "true", "~": "null",
		"no": `"no"`, "y": `"y"`, "_1": `"_1"`, "e5": `"e5"`, ".": `"."`, "2024-01-02": `"2024-01-02"`,
		"10.0.0.1:9092": `"10.0.0.1:9092"`, "10.0.0.1": `"10.0.0.1"`, `"007"`: `"007"`, "'true'": `"true"`, "!!str 5": `"5"`,
	} {
		if got, err := firstTable(t, "tables:\n  t:\n    k: "+text); err != nil || got != `{"k":`+want+"}" {
			t.Errorf("%s: got %s, %v; want %s", text, got, err, want)
		}
	}
}

func TestYAMLAsEditorsSaveIt(t *testing.T) {
	const clean = "tables:\n  t:\n    capacity: 8\n    fields:\n      y: {dtype: int8, shape: [2]}\n"
	const want = `{"capacity":8,"fields":{"y":{"dtype":"int8","shape":[2]}}}`
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{
		"CRLF":           strings.ReplaceAll(clean, "\n", "\r\n"),
		"UTF-8 mark":     "\ufeff" + clean,
		"UTF-16":         utf16,
		"markers":        "# A comment.\n---\n" + clean + "---\n",
		"empty sections": "graphs:\nsources: {}\n" + clean,
		"JSON":           "{\n\t\"tables\": {\"t\": " + want + "}\n}",
		"merges":         "variables:\n  v: &base {capacity: 1, fields: {y: {dtype: int8, shape: [2]}}}\ntables:\n  t:\n    <<: *base\n    capacity: 8\n",
	} {
		if got, err := firstTable(t, text); err != nil || got != want {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
	if _, err := Load(texttest.WriteFile(t, "c.yaml", "# Nothing yet.\n")); err != nil {
		t.Errorf("an empty file: %v", err)
	}
}

func TestSecretsComeFromTheEnvironmentOrAFile(t *testing.T) {
	t.Setenv("KAFKA_USER", "0123")
	t.Chdir(t.TempDir())
	secret := texttest.WriteFile(t, "password", "open sesame\r\n")
	relative := filepath.Join("..", filepath.Base(filepath.Dir(secret)), "password")
	c, err := Load(texttest.WriteFile(t, "c.yaml", "sources:\n  s:\n    sasl:\n      username: !env KAFKA_USER\n      password: !file "+relative))
	if err != nil {
		t.Fatal(err)
	}
	if sasl := c.Sources["s"].SASL; sasl.Username != "0123" || sasl.Password != "open sesame" {
		t.Errorf("got %q and %q", sasl.Username, sasl.Password)
	}
}

func TestMistakesInTheFileAreRefusedWithTheirLine(t *testing.T) {
	laughs := "tables:\n  t:\n    a0: &a0 [1, 1]\n"
	for i := range 40 {
		laughs += fmt.Sprintf("    a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	for _, c := range [][]string{
		{"graphs:\ntabels:\n", "line 2", `"tabels"`},
		{"- tables\n", "line 1", "mapping"},
		{"tables:\n  - name: t\n", "line 2", "tables must be a mapping"},
		{"tables:\n  t:\n  capacity: 3\n", "line 2", `table "t" needs a definition`},
		{"tables:\n  t: {}\n  t: {}\n", "line 3", "already defined at line 2"},
		{"tables:\n  t:\n    episodes:\n", "line 3", "episodes", "{}"},
		{"tables:\n  t:\n    capacity: 010\n", "line 3", "capacity", "leading zero"},
		{"tables:\n  t:\n    capacity: !python/int 1\n", "line 3", "unknown tag"},
		{"tables:\n  t:\n    ? [a]\n    : 1\n", "line 3", "key"},
		{"tables:\n\tt: {}\n", "line 2", "spaces and not tabs"},
		{"tables:\n  t:\n    capacity: 1\n\tfields: {}\n", "line 4", "tab"},
		{"tables:\n  t:\n    capacity:\n", "line 3", `"capacity": no value after the colon`},
		{"tables:\n  t:\n    capacity:\u00a01\n    min_size: 1\n", "line 4", "mapping values are not allowed"},
		{"tables: {}\n---\ngraphs: {}\n", "second document"},
		{"tables:\n  t: &t {a: *t}\n", "contains itself"},
		{"tables:\n  t: &t {<<: *t}\n", "cyclic"},
		{laughs, "aliasing"},
		{"sources:\n  s:\n    topic: a\n    brokkers: []\n", "line 4", `source "s"`, `unknown key "brokkers"`},
		{"sources:\n  s:\n    sasl:\n      password: 12345\n", "line 4", "sasl.password", "want a string"},
		{"sources:\n  s:\n    topic: a\n    tls: null\n", "line 4", `"tls" is null`},
		{"sources:\n  s:\n    topic: !env NOT_SET_ANYWHERE\n", "line 3", "NOT_SET_ANYWHERE"},
		{"sources:\n  s:\n    topic: !file nowhere\n", "line 3", "nowhere"},
	} {
		_, err := Load(texttest.WriteFile(t, "c.yaml", c[0]))
		texttest.WantWords(t, err, append(c[1:], "c.yaml")...)
	}
}
