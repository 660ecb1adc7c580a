package offline

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Python says how to run the Python package, which rewrites the other formats as safetensors, and that as Parquet.
type Python struct {
	Program  string
	Options  map[string]any // for the format's reader, such as episode_steps
	Progress bool
	Log      io.Writer // gets Python's progress bar
}

var minariID = regexp.MustCompile(`^[\w-]+(/[\w-]+)*-v\d+$`)

// isForeign reports whether only the Python package reads a path: a folder, an HDF5 or Parquet file, or a Minari id.
func isForeign(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return errors.Is(err, os.ErrNotExist) && minariID.MatchString(path)
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return true
	}
	start := make([]byte, lengthBytes+1)
	_, _ = file.ReadAt(start, 0) // a short file matches nothing
	return bytes.HasPrefix(start, []byte("PAR1")) || !isNPZ(start) && !isSafetensors(start) && isHDF5(file)
}

// isHDF5 looks for the format's signature. It is at the start, or after a user block of 512 bytes, 1,024, 2,048 and so on.
func isHDF5(file io.ReaderAt) bool {
	signature := make([]byte, 8)
	for at := int64(0); at < 1<<40; at = max(512, 2*at) {
		if _, err := file.ReadAt(signature, at); err != nil {
			break
		}
		if string(signature) == "\x89HDF\r\n\x1a\n" {
			return true
		}
	}
	return false
}

// isImitations reports whether an .npz holds the imitation library's trajectories, whose arrays are not rows.
func (d *dataset) isImitations() bool {
	rows := map[string]int{}
	for _, c := range d.columns {
		rows[c.name] = c.rows
	}
	return d.has("indices") && d.has("acts") && rows["terminal"] > 0 && rows["obs"] > rows["acts"]
}

// open reads a file of any format. Python reads only the fields that are named, if any are.
// Table is nil if the file is to define it.
func (p Python) open(ctx context.Context, path string, fields []string, table *schema.Table) (*dataset, error) {
	if !isForeign(path) {
		rows, err := openDataset(path)
		if err != nil {
			return nil, err
		}
		if !rows.isImitations() && len(p.Options) == 0 {
			return rows, nil
		}
		rows.close()
		for name := range p.Options {
			return nil, fault.Invalid.Errorf("--%s is not for a safetensors or .npz file", strings.ReplaceAll(name, "_", "-"))
		}
	}
	folder, err := os.MkdirTemp("", "replayring-")
	if err != nil {
		return nil, err
	}
	scratch := filepath.Join(folder, "rows.safetensors")
	var rows *dataset
	notes, err := p.run(ctx, "convert", path, scratch, p.readerOptions(fields, table))
	if err == nil {
		rows, err = openDataset(scratch)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(folder))
	}
	rows.scratch, rows.notes = append(rows.scratch, folder), notes
	return rows, nil
}

func (p Python) readerOptions(fields []string, table *schema.Table) map[string]any {
	options := map[string]any{"fields": nil, "axes": nil}
	if maps.Copy(options, p.Options); len(fields) > 0 {
		options["fields"] = fields
	}
	if table != nil {
		axes := map[string]string{}
		for name, field := range table.Fields {
			if field.Ragged != "" {
				axes[name] = field.Ragged
			}
		}
		options["axes"] = axes
	}
	return options
}

// run has a module of the package rewrite a file.
func (p Python) run(ctx context.Context, module, source, target string, options map[string]any) (notes []string, err error) {
	options["progress"] = p.Progress
	command := exec.CommandContext(ctx, p.Program, "-m", "replayring._offline."+module, "--", source, target, string(schema.Encode(options)))
	command.Env = append(os.Environ(), "PYTHONSAFEPATH=1") // no module comes from the working directory
	command.Stderr = p.Log
	var said struct {
		Refusal string   `json:"refusal"`
		Notes   []string `json:"notes"`
	}
	output, err := command.Output()
	if err == nil {
		err = json.Unmarshal(output, &said)
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case said.Refusal != "":
		return nil, fault.Invalid.Errorf("%s", said.Refusal)
	case err == nil:
		return said.Notes, nil
	}
	return nil, fault.Invalid.Errorf("this format needs replayring's Python package, and %s could not run it (%w); "+
		"run `pip install '.[offline,lerobot]'` in a clone, and use the replayring command that this installs", p.Program, err)
}
