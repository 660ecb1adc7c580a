package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"go.yaml.in/yaml/v4"

	"github.com/replayring/replayring/internal/textfile"
)

// scalar returns a scalar as JSON. The tags !env and !file keep secrets out of the file.
func scalar(node *yaml.Node, dir string) (jsontext.Value, error) {
	text := node.Value
	switch {
	case node.Style == 0:
		return plainScalar(node)
	case node.Style&yaml.TaggedStyle == 0, node.ShortTag() == "!!str":
	case node.Tag == "!env":
		if text = os.Getenv(node.Value); text == "" {
			return nil, fmt.Errorf("the environment variable %s is empty or not set", node.Value)
		}
	case node.Tag == "!file":
		if !filepath.IsAbs(text) {
			text = filepath.Join(dir, text)
		}
		contents, err := textfile.Read(text)
		if err != nil {
			return nil, err
		}
		text = strings.TrimRight(string(contents), "\r\n")
	default:
		return nil, errors.New("unknown tag, want !env, !file or !!str; a text that starts with ! needs quotes")
	}
	return jsontext.AppendQuote(nil, text)
}

var (
	leadingZero = regexp.MustCompile(`^[-+]?0[0-9_]+$`)
	nonFinite   = map[string]string{"NaN": `"NaN"`, "+Inf": `"Infinity"`, "-Inf": `"-Infinity"`}
)

// plainScalar reads an unquoted scalar. A float keeps a point or an exponent, since a graph takes a literal's dtype from that.
func plainScalar(node *yaml.Node) (jsontext.Value, error) {
	switch text := jsontext.Value(node.Value); {
	case node.Value == "": // `episodes:` could as well mean "with the defaults" as "none"
		return nil, errors.New("no value after the colon; write one, {} for a mapping with its defaults, or [] for an empty list")
	case leadingZero.Match(text):
		return nil, errors.New("a number with a leading zero is octal to some readers; drop the zero, or quote a text")
	case text.IsValid(): // a number keeps all its digits
		return text, nil
	case node.ShortTag() == "!!timestamp":
		return jsontext.AppendQuote(nil, node.Value)
	}
	var value any
	if err := node.Decode(&value); err != nil {
		return nil, errors.New(withoutValues(err))
	}
	x, isFloat := value.(float64)
	if !isFloat {
		return json.Marshal(value)
	}
	text := strconv.FormatFloat(x, 'e', -1, 64)
	return jsontext.Value(cmp.Or(nonFinite[text], text)), nil
}
