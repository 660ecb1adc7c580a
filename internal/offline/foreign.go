package offline

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/replayring/replayring/internal/fault"
)

// Python says how to run the Python package, which rewrites Minari datasets and HDF5 files as safetensors.
type Python struct {
	Program      string
	EpisodeSteps int // the time limit of an HDF5 file that has no timeouts, or 0
	Progress     bool
	Log          io.Writer // gets Python's progress bar and warnings
}

var minariID = regexp.MustCompile(`^[\w-]+(/[\w-]+)*-v\d+$`)

// foreignFormat returns the format of a path that only the Python package reads, or else "".
func foreignFormat(path string) string {
	file, err := os.Open(path)
	if err != nil {
		if errors.Is(err, os.ErrNotExist) && minariID.MatchString(path) {
			return "minari"
		}
		return ""
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return "minari"
	}
	start := make([]byte, 8)
	if _, _ = file.ReadAt(start, 0); string(start) == "\x89HDF\r\n\x1a\n" {
		return "d4rl"
	}
	return ""
}

// open reads a file of any format.
func (p Python) open(ctx context.Context, path string) (*dataset, error) {
	format := foreignFormat(path)
	if p.EpisodeSteps != 0 && format != "d4rl" {
		return nil, fault.Invalid.Errorf("an episode's steps are only for an HDF5 file")
	}
	if format == "" {
		return openDataset(path)
	}
	folder, err := os.MkdirTemp("", "replayring-")
	if err != nil {
		return nil, err
	}
	scratch := filepath.Join(folder, "rows.safetensors")
	var rows *dataset
	if err = p.convert(ctx, format, path, scratch); err == nil {
		rows, err = openDataset(scratch)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(folder))
	}
	rows.scratch = append(rows.scratch, folder)
	return rows, nil
}

func (p Python) convert(ctx context.Context, format, source, target string) error {
	args := []string{"-m", "replayring._offline.convert"}
	if p.EpisodeSteps != 0 {
		args = append(args, "--episode-steps", strconv.Itoa(p.EpisodeSteps))
	}
	if p.Progress {
		args = append(args, "--progress")
	}
	command := exec.CommandContext(ctx, p.Program, append(args, "--", format, source, target)...)
	command.Env = append(os.Environ(), "PYTHONSAFEPATH=1") // no module comes from the working directory
	command.Stderr = p.Log
	refusal, err := command.Output()
	switch refusal = bytes.TrimSpace(refusal); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case len(refusal) > 0:
		return fault.Invalid.Errorf("%s", refusal)
	}
	return fault.Invalid.Errorf("Minari and HDF5 are read by replayring's Python package, and %s could not run it (%w); "+
		"run `pip install '.[offline]'` in a clone, and use the replayring command that this installs", p.Program, err)
}
