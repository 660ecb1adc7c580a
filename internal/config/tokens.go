package config

import (
	"github.com/go-json-experiment/json"
	"go.yaml.in/yaml/v4"

	"github.com/replayring/replayring/internal/access"
)

// addToken reads an entry of the section tokens. Its errors give the line and quote nothing, because a typing
// mistake can put the secret anywhere, even in a key or in the token's name.
func (f *File) addToken(entry member, dir string) error {
	if entry.value.Kind != yaml.MappingNode {
		return errorAt(entry.key, "a token needs a definition, as in `name: {secret: !env NAME, role: read}`")
	}
	var d access.Definition
	const text, list = "a text, with quotes if it looks like anything else", "a list of names, which may be []"
	keys := map[string]struct {
		into any
		want string
	}{"secret": {&d.Secret, text}, "role": {&d.Role, text}, "tables": {&d.Tables, list}, "variables": {&d.Variables, list}}
	for _, m := range members(entry.value) {
		key, known := keys[m.key.Value]
		if !known {
			return errorAt(m.key, "a token has an unknown key, want secret, role, tables or variables, each followed by a colon and a space")
		}
		value, _, err := toJSON(m, dir)
		switch tag := m.value.Tag; {
		case err != nil && tag == "!env":
			return errorAt(m.key, "a token's %q: the environment variable is not set, is empty, or is not text", m.key.Value)
		case err != nil && tag == "!file":
			return errorAt(m.key, "a token's %q: the file cannot be read, or is not text; a relative path starts at %s", m.key.Value, dir)
		// Refuse null: it would be read as an absent list, which grants every table or variable.
		case err != nil || string(value) == "null" || json.Unmarshal(value, key.into) != nil:
			return errorAt(m.key, "a token's %q must be %s", m.key.Value, key.want)
		}
	}
	if err := f.Tokens.Add(entry.key.Value, d); err != nil {
		return errorAt(entry.key, "this token: %v", err)
	}
	return nil
}
