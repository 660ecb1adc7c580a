package main

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Validate is called by kong. It refuses a flag or a variable whose text is empty, which is what an unset shell
// variable or a missing secret gives. Taken for absent, it would turn off the token, TLS or the data directory.
func (*commands) Validate(parsed *kong.Context) error {
	for _, flag := range parsed.Flags() {
		if origin := originOf(parsed, flag); origin != "" && !flag.Tag.Has("mayBeEmpty") && isBlank(parsed.FlagValue(flag)) {
			return fmt.Errorf("%s is empty; give it a value, or leave it out", origin)
		}
	}
	return nil
}

// originOf names the flag or the variable that gave a flag its value, or returns "" if neither did.
func originOf(parsed *kong.Context, flag *kong.Flag) string {
	if slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Flag == flag }) {
		return "--" + flag.Name
	}
	for _, name := range flag.Envs {
		if _, set := os.LookupEnv(name); set {
			return fmt.Sprintf("%s, the variable for --%s,", name, flag.Name)
		}
	}
	return ""
}

func isBlank(value any) bool {
	switch value := value.(type) {
	case string:
		return strings.TrimSpace(value) == ""
	case []string:
		return strings.TrimSpace(strings.Join(value, "")) == ""
	case []int32:
		return len(value) == 0
	}
	return false
}
