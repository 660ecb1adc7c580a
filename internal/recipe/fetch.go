package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
)

const toolsFolder = "build/cuda"

// wheels gives pip's arguments for each tool.
// gorgonia.org/cu does not compile against CUDA 13. The first release of CUDA 12 gives PTX that the most drivers load.
var wheels = map[string][]string{
	"header": {"nvidia-cuda-runtime-cu12==12.0.146", "--platform=manylinux1_x86_64"},
	"nvrtc":  {"nvidia-cuda-nvrtc-cu12==12.0.140"},
	"ptxas":  {"nvidia-cuda-nvcc-cu12==12.0.140"},
	"zig":    {"ziglang==0.14.1"},
}

// fetch returns the folder of a tool, which pip fetches the first time.
func fetch(tool string) (string, error) {
	wheel, known := wheels[tool]
	if !known {
		return "", fmt.Errorf("there is no tool %q", tool)
	}
	folder, err := publish(filepath.Join(toolsFolder, tool), func(folder string) error {
		pip := []string{
			cmp.Or(os.Getenv("PYTHON"), "python3"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check",
			"--no-deps", "--no-compile", "--no-user", "--only-binary=:all:", "--target", folder,
		}
		return run([]string{"PIP_ROOT_USER_ACTION=ignore", "PIP_REQUIRE_VIRTUALENV=false"}, append(pip, wheel...)...)
	})
	if err != nil {
		return "", fmt.Errorf("%w (%s: %w)", noTools, wheel[0], err)
	}
	return folder, nil
}

// publish returns the absolute path of a folder, which fill makes unless it exists.
// The folder appears whole or not at all, so builds may be interrupted, or run side by side.
func publish(folder string, fill func(folder string) error) (string, error) {
	folder, err := filepath.Abs(folder)
	if err != nil || exists(folder) {
		return folder, err
	}
	draft := folder + "." + rand.Text()
	if err := os.MkdirAll(draft, 0o755); err != nil {
		return "", err
	}
	defer os.RemoveAll(draft)
	if err := fill(draft); err != nil {
		return "", err
	}
	if err := os.Rename(draft, folder); err != nil && !exists(folder) {
		return "", err
	}
	return folder, nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
