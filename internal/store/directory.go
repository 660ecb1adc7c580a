package store

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/replayring/replayring/internal/fault"
)

// The names of our files. Anything else in the directory is left alone.
const (
	lockName     = "lock.rr"
	markerName   = "synced.rr"
	snapshotName = "snapshot.rr"
	tempSuffix   = ".tmp"
)

func segmentName(number int64) string { return fmt.Sprintf("log-%010d.rr", number) }

func segmentNumber(name string) (int64, bool) {
	number, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(name, "log-"), ".rr"), 10, 64)
	return number, err == nil && number > 0 && name == segmentName(number)
}

// stagedName starts as a segment's name does, so that a backup which copies log-*.rr gets both.
func stagedName(number int64) string { return fmt.Sprintf("log-staged-%016x.rr", number) }

func stagedNumber(name string) (int64, bool) {
	number, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(name, "log-staged-"), ".rr"), 16, 64)
	return number, err == nil && number > 0 && name == stagedName(number)
}

func isTemp(name string) bool {
	final, found := strings.CutSuffix(name, tempSuffix)
	_, isSegment := segmentNumber(final)
	return found && (isSegment || final == markerName || final == snapshotName)
}

// directory is all that the store needs of a file system. Tests replace it with one that can lose power.
type directory interface {
	// Lock makes the directory if need be, and keeps others out until the closer is called or the process ends.
	Lock() (io.Closer, error)
	List() ([]string, error)
	Open(name string, flag int) (file, error)
	Rename(from, to string) error
	Remove(name string) error
	// Sync makes the directory's entries durable.
	Sync() error
	// Path is for messages. The name "" gives the directory's own.
	Path(name string) string
}

// file allows Sync at the same time as any other call but Close.
type file interface {
	io.ReaderAt
	io.Closer
	// Write stores the parts one after another. If it fails, any leading part of them may have been stored.
	Write(offset int64, parts ...[]byte) error
	Size() (int64, error)
	Truncate(size int64) error
	Sync() error
}

// withFile calls use with the named file open.
func withFile(dir directory, name string, flag int, use func(file) error) error {
	f, err := dir.Open(name, flag)
	if err != nil {
		return err
	}
	err = use(f)
	return cmp.Or(err, f.Close())
}

// writeAtomically has fill write a temporary file, which it syncs and renames to name. So name gets the whole
// contents or stays as it was. The rename is durable only once the caller has synced the directory.
func writeAtomically(dir directory, name string, fill func(file) error) error {
	temp := name + tempSuffix
	err := withFile(dir, temp, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, func(f file) error {
		if err := fill(f); err != nil {
			return err
		}
		return f.Sync()
	})
	if err == nil {
		err = dir.Rename(temp, name)
	}
	if err != nil {
		_ = dir.Remove(temp) // if it stays, the next attempt or start-up deals with it
	}
	return err
}

// removeWhere removes the files whose names match.
func removeWhere(dir directory, match func(name string) bool) error {
	names, err := dir.List()
	if err != nil {
		return err
	}
	for _, name := range names {
		if !match(name) {
			continue
		}
		if failed := dir.Remove(name); !errors.Is(failed, os.ErrNotExist) { // a staged file may be discarded meanwhile
			err = errors.Join(err, failed)
		}
	}
	return err
}

// isExhausted reports whether err is a lack of something that may come back: room on the disk, or descriptors.
func isExhausted(err error) bool {
	return isFull(err) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// diskFault adds what was being done to err. For a lack of room or of descriptors, it sets the code to fault.OutOfSpace.
func diskFault(doing string, err error) error {
	code := fault.CodeOf(err)
	if isExhausted(err) {
		code = fault.OutOfSpace
	}
	return code.Errorf("%s: %w", doing, err)
}
