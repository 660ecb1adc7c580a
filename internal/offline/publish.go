package offline

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"

	"github.com/replayring/replayring/internal/fault"
)

func checkVacant(path string, overwrite bool) error {
	switch info, _ := os.Stat(path); { // any other trouble shows when the file is made
	case info == nil:
	case !info.Mode().IsRegular():
		return fault.Invalid.Errorf("%s exists, and is not a plain file", path)
	case !overwrite:
		return fault.Conflict.Errorf("%s exists; choose another name, or allow overwrite", path)
	}
	return nil
}

// scratchBeside makes a hidden file beside the result, which only its owner may read, like the files of a data directory.
func scratchBeside(path string) (*os.File, error) {
	name := filepath.Join(filepath.Dir(path), ".replayring-"+rand.Text()+".part")
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, fault.Invalid.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	return file, nil
}

func discard(file *os.File) {
	file.Close()
	os.Remove(file.Name())
}

// publish gives a finished scratch file its name, in a way that survives a crash.
func publish(file *os.File, path string) (size int64, err error) {
	info, err := file.Stat()
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return 0, err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return 0, err
	}
	if folder, err := os.Open(filepath.Dir(path)); err == nil {
		_ = folder.Sync() // not every system can
		folder.Close()
	}
	return info.Size(), nil
}
