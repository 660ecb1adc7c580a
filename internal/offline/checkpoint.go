package offline

import (
	"context"
	"errors"
	"os"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
)

// Checkpoint saves a server's checkpoint in a file, whole or not at all, and returns its size.
func Checkpoint(ctx context.Context, server *client.Client, selection *client.Selection, path string, overwrite bool) (int64, error) {
	if err := checkVacant(path, overwrite); err != nil {
		return 0, err
	}
	file, err := scratchBeside(path)
	if err != nil {
		return 0, err
	}
	defer discard(file)
	if _, err := server.Checkpoint(ctx, file, selection); err != nil {
		return 0, err
	}
	return publish(file, path)
}

// Restore sends a checkpoint's file to a server.
func Restore(ctx context.Context, server *client.Client, path string, options client.RestoreOptions) (client.Restored, error) {
	file, err := os.Open(path)
	if err != nil {
		return client.Restored{}, fault.Invalid.Errorf("cannot read %s: %w", path, errors.Unwrap(err))
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return client.Restored{}, err
	}
	if !info.Mode().IsRegular() {
		return client.Restored{}, fault.Invalid.Errorf("%s is not a plain file", path)
	}
	return server.Restore(ctx, file, info.Size(), options)
}
