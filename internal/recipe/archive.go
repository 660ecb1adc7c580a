package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const jumpsSource = "gpu/loader/jumps.c"

var declaration = regexp.MustCompile(`CUresult\s+(cu[A-Z]\w*)\s*\(`)

// buildArchive returns a folder with libcuda.a, whose name is a hash of what went into it.
func (t toolchain) buildArchive() (string, error) {
	source, err := os.ReadFile(jumpsSource)
	if err != nil {
		return "", err
	}
	hash := sha256.Sum256(fmt.Append(source, t.cc, wheels["header"]))
	return publish(filepath.Join(toolsFolder, "loader", fmt.Sprintf("%x", hash[:8])), func(folder string) error {
		if err := t.listFunctions(folder); err != nil {
			return err
		}
		object := filepath.Join(folder, "jumps.o")
		if err := run(nil, slices.Concat(t.cc, []string{"-O2", "-fPIC", "-I" + folder, "-c", "-o", object, jumpsSource})...); err != nil {
			return err
		}
		return run(nil, slices.Concat(t.ar, []string{"rcs", filepath.Join(folder, "libcuda.a"), object})...)
	})
}

// listFunctions writes functions.h. It reads cuda.h after the preprocessor, which gives names such as cuMemAlloc_v2.
func (t toolchain) listFunctions(folder string) error {
	probe := filepath.Join(folder, "probe.c")
	if err := os.WriteFile(probe, []byte("#include <cuda.h>\n"), 0o644); err != nil {
		return err
	}
	header, err := output(slices.Concat(t.cc, []string{"-E", probe})...)
	if err != nil {
		return err
	}
	var lines []string
	for _, match := range declaration.FindAllStringSubmatch(header, -1) {
		if match[1] != "cuInit" { // jumps.c has its own
			lines = append(lines, "FUNCTION("+match[1]+")\n")
		}
	}
	slices.Sort(lines)
	return os.WriteFile(filepath.Join(folder, "functions.h"), []byte(strings.Join(slices.Compact(lines), "")), 0o644)
}
