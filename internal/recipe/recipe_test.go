package main

import (
	"debug/elf"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o644))
}

// Like gorgonia.org/cu, this server names a folder where a toolkit and a driver may be.
const gpuServer = `//go:build cuda

package main

// #cgo CFLAGS: -I${SRCDIR}/toolkit
// #cgo LDFLAGS: -L${SRCDIR}/toolkit -lcuda
// #include <cuda.h>
import "C"

func main() { print("cuInit gave ", C.cuInit(0), ", cuCtxSynchronize ", C.cuCtxSynchronize()) }
`

const plainServer = `//go:build !cuda

package main

var whyNoGPU string

func main() { print(whyNoGPU) }
`

const smallHeader = `typedef enum { CUDA_SUCCESS, CUDA_ERROR_NOT_INITIALIZED = 3, CUDA_ERROR_NOT_FOUND = 500 } CUresult;
CUresult cuInit(unsigned flags);
CUresult cuCtxSynchronize(void);
`

// enterModule moves to a small module with the real jumps.c, whose header needs no fetching.
func enterModule(t *testing.T) {
	t.Helper()
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" || isMissing("gcc") {
		t.Skip("needs Linux on x86-64, with gcc")
	}
	jumps, err := os.ReadFile(filepath.Join("..", "..", jumpsSource))
	must(t, err)
	root := filepath.Join(t.TempDir(), "with a space")
	write(t, filepath.Join(root, jumpsSource), string(jumps))
	t.Chdir(root)
	write(t, "go.mod", "module server\n\ngo 1.26\n")
	write(t, "cmd/replayring/gpu.go", gpuServer)
	write(t, "cmd/replayring/plain.go", plainServer)
	write(t, toolsFolder+"/header/nvidia/cuda_runtime/include/cuda.h", smallHeader)
	t.Setenv("REPLAYRING_BUILD", "")
	t.Setenv("CGO_ENABLED", "")
}

// wantServerToSay builds the server and runs it.
func wantServerToSay(t *testing.T, want string) {
	t.Helper()
	must(t, buildServer("server", []string{"-ldflags=-s -w"}, false, false))
	got, err := output("sh", "-c", "./server 2>&1")
	if err != nil || got != want {
		t.Errorf("the server said %q (%v), want %q", got, err, want)
	}
}

func TestOurHeaderAndArchiveWinOverAnInstalledToolkit(t *testing.T) {
	enterModule(t)
	write(t, "cmd/replayring/toolkit/cuda.h", "#error the toolkit's header\n")
	write(t, "driver.c", "int cuInit(void) { return 1; } int cuCtxSynchronize(void) { return 1; }\n")
	must(t, run(nil, "gcc", "-shared", "-o", "cmd/replayring/toolkit/libcuda.so", "driver.c"))
	wantServerToSay(t, "cuInit gave 0, cuCtxSynchronize 3")
	server, err := elf.Open("server")
	must(t, err)
	defer server.Close()
	needed, err := server.ImportedLibraries()
	if err != nil || slices.ContainsFunc(needed, func(name string) bool { return strings.Contains(name, "cuda") }) {
		t.Errorf("the server needs %v (%v)", needed, err)
	}

	t.Log("a change to the archive alone must reach the server")
	jumps, err := os.ReadFile(jumpsSource)
	must(t, err)
	write(t, jumpsSource, strings.Replace(string(jumps), "return CUDA_ERROR_NOT_INITIALIZED", "return 4", 1))
	wantServerToSay(t, "cuInit gave 0, cuCtxSynchronize 4")
}

func TestALackIsBuiltInOrFailsTheBuild(t *testing.T) {
	for _, c := range []struct {
		variable, value string
		reason          noGPUReason
	}{
		{"CC", "no-such-compiler", noCompiler},
		{"CGO_ENABLED", "0", noCgo},
		{"PYTHON", "no-such-python", noTools},
		{"REPLAYRING_BUILD", "cpu", declined},
	} {
		t.Run(c.variable, func(t *testing.T) {
			enterModule(t)
			must(t, os.RemoveAll(toolsFolder))
			t.Setenv(c.variable, c.value)
			wantServerToSay(t, string(c.reason))
			err := buildServer("server", nil, false, true)
			if c.reason == declined {
				must(t, err)
			} else if !errors.Is(err, c.reason) {
				t.Errorf("a build that needs GPU support gave %v, want %v", err, c.reason)
			}
		})
	}
}

func TestAnUnknownBuildIsRefused(t *testing.T) {
	t.Setenv("REPLAYRING_BUILD", "cuda")
	if _, err := chosenEnvironment(false); err == nil || !strings.Contains(err.Error(), "Leave it unset") {
		t.Errorf("got %v", err)
	}
}
