package main

import (
	"os"
	"strings"
	"testing"
)

func TestFindsWhatATargetLacks(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{
		"go.mod":       "module m\ngo 1.26",
		"a.go":         "package m\nfunc A() { system(); fast() }\nfunc fast()",
		"a_linux.go":   "package m\nfunc system() {}",
		"fast_amd64.s": "",
	} {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if err := checkTarget(".", "linux-amd64"); err != nil {
		t.Error(err)
	}
	for target, want := range map[string]string{"windows-amd64": "undefined: system", "linux-arm64": "fast has no body"} {
		if err := checkTarget(".", target); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", target, err, want)
		}
	}
}
