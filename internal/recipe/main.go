// Recipe is the one way to build with GPU support: make, pip and Docker all run it, from the module's root.
//
//	go tool recipe [-portable] [-need-gpu] server FILE [BUILD FLAG...]    builds the server, with GPU support if it can
//	go tool recipe [-portable] with COMMAND...                            runs a command whose Go builds have GPU support
//	go tool recipe fetch TOOL                                             puts a tool in build/cuda/TOOL
//
// REPLAYRING_BUILD=cpu asks for a server without GPU support. PYTHON names the interpreter whose pip fetches tools.
// Go would build the recipe itself for GOOS and GOARCH, so callers clear them, and pass them as -goos and -goarch.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strings"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("replayring: ")
	portable := flag.Bool("portable", false, "build for other machines too: for glibc 2.17, or with no C library. Implies -need-gpu")
	needGPU := flag.Bool("need-gpu", false, "fail if a server for Linux on x86-64 would lack GPU support that was not declined")
	flag.Func("goos", "the `system` to build for", func(system string) error { return os.Setenv("GOOS", system) })
	flag.Func("goarch", "the `architecture` to build for", func(machine string) error { return os.Setenv("GOARCH", machine) })
	flag.Parse()
	if err := dispatch(flag.Args(), *portable, *needGPU || *portable); err != nil {
		log.Fatal(err)
	}
}

func dispatch(args []string, portable, needGPU bool) error {
	if len(args) >= 2 {
		switch args[0] {
		case "server":
			return buildServer(args[1], args[2:], portable, needGPU)
		case "with":
			return runWithGPU(args[1:], portable)
		case "fetch":
			_, err := fetch(args[1])
			return err
		}
	}
	return errors.New("usage: go tool recipe [FLAG...] server FILE | with COMMAND... | fetch TOOL")
}

// run runs a command with further environment variables, and shows its output.
func run(env []string, words ...string) error {
	command := exec.Command(words[0], words[1:]...)
	command.Env, command.Stdout, command.Stderr = append(os.Environ(), env...), os.Stdout, os.Stderr
	if err := command.Run(); err != nil {
		return fmt.Errorf("%s: %w", words[0], err)
	}
	return nil
}

// output returns what a command prints.
func output(words ...string) (string, error) {
	command := exec.Command(words[0], words[1:]...)
	command.Stderr = os.Stderr
	text, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", strings.Join(words, " "), err)
	}
	return string(text), nil
}
