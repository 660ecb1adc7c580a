package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// portableTags make Go resolve host names and users itself, so that the server does not depend on glibc's version for that.
const portableTags = "netgo,osusergo"

// settings is what `go env` says.
type settings struct {
	GOOS, GOARCH, GOHOSTOS, GOHOSTARCH, GOFLAGS, CC string

	Cgo string `json:"CGO_ENABLED"`
}

func readSettings() (s settings, err error) {
	text, err := output("go", "env", "-json", "GOOS", "GOARCH", "GOHOSTOS", "GOHOSTARCH", "GOFLAGS", "CC", "CGO_ENABLED")
	if err == nil {
		err = json.Unmarshal([]byte(text), &s)
	}
	return s, err
}

func (s settings) withTags(tags string) string { return "GOFLAGS=" + s.GOFLAGS + " -tags=" + tags }

// plainEnvironment returns the variables for a build without GPU support.
func plainEnvironment(portable bool) ([]string, error) {
	if !portable {
		return nil, nil
	}
	s, err := readSettings()
	// Without cgo the tags change nothing, except that the packages of a portable GPU build can be reused.
	return []string{"CGO_ENABLED=0", s.withTags(portableTags)}, err
}

// gpuEnvironment returns the variables with which Go builds with GPU support. It fails with a noGPUReason if that cannot be had.
func gpuEnvironment(portable bool) ([]string, error) {
	s, err := readSettings()
	if err != nil {
		return nil, err
	}
	tools, err := s.toolchain(portable)
	if err != nil {
		return nil, err
	}
	header, err := fetch("header")
	if err != nil {
		return nil, err
	}
	// The folders are part of CC so that they come before all others. gorgonia.org/cu names the usual places of
	// a toolkit and of the driver, where it could find a CUDA 13 header, or a library that the server would then need.
	tools.cc = append(tools.cc, "-I"+filepath.Join(header, "nvidia", "cuda_runtime", "include"))
	folder, err := tools.buildArchive()
	if err != nil {
		return nil, err
	}
	// Go's build cache ignores changes to a C library, but not to the tags. So the archive's hash goes in a tag, to force a new link.
	tags := "cuda,loader_" + filepath.Base(folder)
	if portable {
		tags += "," + portableTags
	}
	return []string{"CGO_ENABLED=1", "CC=" + joinWords(append(tools.cc, "-L"+folder)), s.withTags(tags)}, nil
}

// toolchain is the commands that compile C and make archives.
type toolchain struct{ cc, ar []string }

func (s settings) toolchain(portable bool) (toolchain, error) {
	switch {
	case s.GOOS != "linux" || s.GOARCH != "amd64":
		return toolchain{}, otherSystem
	case os.Getenv("CGO_ENABLED") == "0":
		return toolchain{}, noCgo
	case portable:
		return zigToolchain()
	case s.GOHOSTOS != s.GOOS || s.GOHOSTARCH != s.GOARCH:
		return toolchain{}, crossBuilt
	}
	tools := toolchain{cc: splitWords(s.CC), ar: []string{"ar"}}
	if slices.ContainsFunc([]string{tools.cc[0], tools.ar[0]}, isMissing) {
		return toolchain{}, noCompiler
	}
	if s.Cgo == "0" { // by `go env -w`
		return toolchain{}, noCgo
	}
	return tools, nil
}

// zigToolchain compiles and links for glibc 2.17, whatever this machine has.
func zigToolchain() (toolchain, error) {
	folder, err := fetch("zig")
	if err != nil {
		return toolchain{}, err
	}
	zig := filepath.Join(folder, "ziglang", "zig")
	// gorgonia.org/cu asks for -I/usr/include. Naming it as the last system folder keeps it behind zig's own headers.
	cc := []string{zig, "cc", "-target", "x86_64-linux-gnu.2.17", "-idirafter", "/usr/include"}
	return toolchain{cc: cc, ar: []string{zig, "ar"}}, os.Setenv("ZIG_GLOBAL_CACHE_DIR", folder+"-cache")
}

func isMissing(program string) bool {
	_, err := exec.LookPath(program)
	return err != nil
}

// Go splits CC at spaces. A word may be in single or double quotes, and nothing is escaped.
var word = regexp.MustCompile(`"([^"]*)"|'([^']*)'|(\S+)`)

func splitWords(command string) (words []string) {
	for _, match := range word.FindAllStringSubmatch(command, -1) {
		words = append(words, match[1]+match[2]+match[3])
	}
	return words
}

func joinWords(words []string) string {
	quoted := make([]string, len(words))
	for i, w := range words {
		quote := `"`
		if strings.Contains(w, quote) {
			quote = "'"
		}
		quoted[i] = quote + w + quote
	}
	return strings.Join(quoted, " ")
}
