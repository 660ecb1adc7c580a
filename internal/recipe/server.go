package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
)

// noGPUReason says why a build has no GPU support, and how to get it. It is linked into the server by a quoted
// -X flag, so it must hold no quotes.
type noGPUReason string

func (r noGPUReason) Error() string { return string(r) }

const (
	otherSystem noGPUReason = "GPUs are supported only on Linux on x86-64"
	declined    noGPUReason = "it was built with REPLAYRING_BUILD=cpu. Build or install it again without that"
	noCgo       noGPUReason = "it was built with CGO_ENABLED=0. Build or install it again without that"
	crossBuilt  noGPUReason = "it was built on another system. Build it on Linux on x86-64, or with `make wheel`"
	noCompiler  noGPUReason = "there was no C compiler when it was built. Install gcc, then build or install it again"
	noTools     noGPUReason = "pip could not fetch a tool for its build. Build or install it again where `python3 -m pip install` works"
)

// buildServer writes the server to file. Where GPU support cannot be had, it says so, and builds the reason in.
func buildServer(file string, flags []string, portable, needGPU bool) error {
	env, err := chosenEnvironment(portable)
	if reason, lacking := errors.AsType[noGPUReason](err); lacking {
		if needGPU && reason != otherSystem && reason != declined {
			return fmt.Errorf("the server would have no GPU support: %w. To accept that, set REPLAYRING_BUILD=cpu", err)
		}
		log.Printf("the server will have no GPU support: %v", err)
		flags = withLinkerFlag(flags, fmt.Sprintf("-X 'main.whyNoGPU=%s'", reason))
		env, err = plainEnvironment(portable)
	}
	if err != nil {
		return err
	}
	return run(env, slices.Concat([]string{"go", "build", "-o", file}, flags, []string{"./cmd/replayring"})...)
}

// withLinkerFlag adds to the -ldflags among flags, since Go heeds only the last one.
func withLinkerFlag(flags []string, more string) []string {
	given := "-ldflags="
	for _, flag := range flags {
		if strings.HasPrefix(flag, "-ldflags=") {
			given = flag + " "
		}
	}
	return append(flags, given+more)
}

func chosenEnvironment(portable bool) ([]string, error) {
	switch build := strings.ToLower(strings.TrimSpace(os.Getenv("REPLAYRING_BUILD"))); build {
	case "", "none": // none is for pip, which then builds no server
		return gpuEnvironment(portable)
	case "cpu":
		return nil, declined
	default:
		return nil, fmt.Errorf("REPLAYRING_BUILD is %q, want cpu or none. Leave it unset for a server with GPU support", build)
	}
}

func runWithGPU(command []string, portable bool) error {
	env, err := gpuEnvironment(portable)
	if err != nil {
		return fmt.Errorf("cannot build with GPU support: %w", err)
	}
	return run(env, command...)
}
