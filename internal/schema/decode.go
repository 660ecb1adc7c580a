// Package schema reads and checks the definitions of tables and variables, and fills in their defaults.
package schema

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

var strict = json.JoinOptions(json.RejectUnknownMembers(true), json.WithUnmarshalers(json.UnmarshalFromFunc(wholeNumber)))

// Decode reads JSON into a definition. It refuses unknown keys, and names the place of every mistake.
func Decode(text []byte, definition any) error {
	err := json.Unmarshal(text, definition, strict)
	if err == nil {
		return nil
	}
	if syntactic, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset := min(int(syntactic.ByteOffset), len(text))
		line := 1 + bytes.Count(text[:offset], []byte("\n"))
		return fault.Malformed.Errorf("the definition is not valid JSON, on line %d: %w", line, cmp.Or(fault.BareNonFinite(text[offset:]), err))
	}
	semantic, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return fault.Malformed.Errorf("the definition is not valid JSON: %w", err)
	}
	place := "the definition"
	if path := slices.Collect(semantic.JSONPointer.Tokens()); len(path) > 0 {
		place = strconv.Quote(strings.Join(path, "."))
	}
	switch {
	case errors.Is(err, json.ErrUnknownName):
		return fault.Invalid.Errorf("unknown key %s, want one of %s", place, strings.Join(keysOf(semantic.GoType), ", "))
	case semantic.GoType == reflect.TypeFor[Duration]() && semantic.JSONKind != '"':
		return fault.Invalid.Errorf(`%s: got %s, want a duration with its unit, such as "60s"`, place, jsonKinds[semantic.JSONKind])
	case semantic.Err != nil:
		return fault.Invalid.Errorf("%s: %w", place, semantic.Err)
	}
	return fault.Invalid.Errorf("%s: got %s, want %s", place, jsonKinds[semantic.JSONKind], cmp.Or(wantedKinds[semantic.GoType.Kind()], "a string"))
}

// wholeNumber decodes every int of a definition. It also takes 1e6 and 1000.0, as people and Python often write sizes.
func wholeNumber(decoder *jsontext.Decoder, n *int) error {
	text, err := decoder.ReadValue()
	if err == nil {
		*n, err = ParseInt(string(text))
	}
	return err
}

// ParseInt reads a whole number, which may be written as a float.
func ParseInt(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil {
		return n, nil
	}
	x, err := strconv.ParseFloat(text, 64)
	if err != nil || x != math.Trunc(x) || math.Abs(x) > 1<<53 {
		return 0, fault.Invalid.Errorf("got %.40s, want a whole number that fits 64 bits", text)
	}
	return int(x), nil
}

var jsonKinds = map[jsontext.Kind]string{
	'n': "null", 't': "true", 'f': "false", '"': "a string", '0': "a number", '{': "an object", '[': "a list",
}

// wantedKinds says what JSON a Go type takes. Any other type takes a string.
var wantedKinds = map[reflect.Kind]string{
	reflect.Struct: "an object", reflect.Map: "an object", reflect.Slice: "a list", reflect.Bool: "true or false",
	reflect.Float64: "a number", reflect.Int32: "a whole number", reflect.Int64: "a whole number",
}

// keysOf lists the JSON keys of a struct.
func keysOf(t reflect.Type) []string {
	var keys []string
	for _, field := range reflect.VisibleFields(t) {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

// Encode returns a definition as JSON with the keys of its maps sorted, so that equal definitions give equal text.
func Encode(definition any) []byte {
	text, err := json.Marshal(definition, json.Deterministic(true))
	if err != nil {
		panic(fmt.Sprintf("schema: a checked definition does not encode: %v", err))
	}
	return text
}

// Difference describes the first place at which two encoded definitions differ, leaving out the
// top-level keys in ignored. It returns "" if there is none.
func Difference(have, want []byte, ignored ...string) string {
	return difference("", have, want, ignored)
}

func difference(path string, have, want jsontext.Value, ignored []string) string {
	haveParts, wantParts := parts(have), parts(want)
	if haveParts == nil || wantParts == nil {
		if string(have) == string(want) { // compare the text, since in a graph 1 and 1.0 have different dtypes
			return ""
		}
		return fmt.Sprintf("%s is %s, not %s", path[1:], excerpt(have), excerpt(want))
	}
	keys := slices.AppendSeq(slices.Collect(maps.Keys(haveParts)), maps.Keys(wantParts))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		if slices.Contains(ignored, key) {
			continue
		}
		if found := difference(path+"."+key, haveParts[key], wantParts[key], nil); found != "" {
			return found
		}
	}
	return ""
}

// parts splits an object by key and a list of objects by index. It returns nil for anything else.
func parts(value jsontext.Value) (members map[string]jsontext.Value) {
	var items []jsontext.Value
	switch {
	case json.Unmarshal(value, &members) == nil:
		return members
	case json.Unmarshal(value, &items) != nil || len(items) == 0 || items[0].Kind() != '{':
		return nil
	}
	members = make(map[string]jsontext.Value, len(items))
	for i, item := range items {
		members[strconv.Itoa(i)] = item
	}
	return members
}

func excerpt(value jsontext.Value) string {
	if len(value) == 0 {
		return "absent"
	}
	return fmt.Sprintf("%.120s", value)
}
