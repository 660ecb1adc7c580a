package fault

import (
	"bytes"
	"errors"
)

// BareNonFinite explains a JSON syntax error that is caused by an unquoted NaN or Infinity, as Python writes them.
// rest is the text from the error's offset on. For any other cause it returns nil.
func BareNonFinite(rest []byte) error {
	if rest = bytes.TrimPrefix(rest, []byte("-")); !bytes.HasPrefix(rest, []byte("NaN")) && !bytes.HasPrefix(rest, []byte("Infinity")) {
		return nil
	}
	return errors.New(`JSON has no bare NaN or Infinity, though Python's json module writes them; ` +
		`send the strings "NaN", "Infinity" and "-Infinity"`)
}
