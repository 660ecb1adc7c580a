package store

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/replayring/replayring/internal/fault"
)

// Only the server's user may read what it stores. A group is often every user of the machine.
const (
	directoryMode = 0o700
	fileMode      = 0o600
)

// disk implements directory on the real file system. Its value is the path.
type disk string

func (d disk) Path(name string) string { return filepath.Join(string(d), name) }

func (d disk) Lock() (io.Closer, error) {
	if err := d.make(); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(d.Path(lockName), os.O_RDWR|os.O_CREATE, fileMode)
	if err != nil {
		return nil, err
	}
	locked, err := tryLock(f)
	if locked {
		return f, nil
	}
	f.Close()
	if err != nil {
		return nil, &fs.PathError{Op: "lock", Path: f.Name(), Err: err}
	}
	return nil, fault.Conflict.Errorf("it is in use by another server, which holds %s; "+
		"stop that server, or give this one a directory of its own", f.Name())
}

// make creates the directory and its missing parents, durably.
func (d disk) make() error {
	parent := disk(d.Path(".."))
	if _, err := os.Stat(d.Path("")); !errors.Is(err, fs.ErrNotExist) || parent == d {
		return err
	}
	if err := parent.make(); err != nil {
		return err
	}
	if err := os.MkdirAll(d.Path(""), directoryMode); err != nil {
		return err
	}
	return parent.Sync()
}

func (d disk) List() ([]string, error) {
	entries, err := os.ReadDir(d.Path(""))
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

func (d disk) Open(name string, flag int) (file, error) {
	f, err := os.OpenFile(d.Path(name), flag, fileMode)
	if err != nil {
		return nil, err
	}
	return diskFile{f}, nil
}

func (d disk) Remove(name string) error { return os.Remove(d.Path(name)) }

type diskFile struct{ *os.File }

// Size may move the offset, which no other method uses.
func (f diskFile) Size() (int64, error) { return f.Seek(0, io.SeekEnd) }
