// Package texttest writes the files that tests read, and checks the words of messages.
package texttest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// WriteFile returns the path of a new file that lasts as long as the test.
func WriteFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// WantWords fails unless a string or an error holds all the words.
func WantWords(t *testing.T, got any, words ...string) {
	t.Helper()
	text, _ := got.(string)
	if err, ok := got.(error); ok {
		text = err.Error()
	}
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("got %v, want it to say %q", got, word)
		}
	}
}
